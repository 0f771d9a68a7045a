// Test cases in ONNX's layout, and the rules by which `ferrule check` compares their outputs.

import assert from "node:assert/strict";
import { existsSync, readFileSync, readdirSync, statSync } from "node:fs";
import { join, sep } from "node:path";

import { Session, decodeTensor } from "./setup.mjs";

/** @typedef {{ type: string, shape: number[], data: ArrayLike<number | bigint | string> }} Tensor */
/** @typedef {{ atol?: number, rtol?: number, l2?: number }} Tolerance */

/**
 * The case's model, with its other files as external data.
 * @param {string} folder
 * @returns {Session}
 */
export function openCase(folder) {
  const externalData = {};
  for (const path of readdirSync(folder, { recursive: true })) {
    const isOwn = path === "model.onnx" || path === "data.json" || path.startsWith("test_data_set_");
    if (!isOwn && statSync(join(folder, path)).isFile()) {
      externalData[path.replaceAll(sep, "/")] = readFileSync(join(folder, path));
    }
  }
  return new Session(readFileSync(join(folder, "model.onnx")), { externalData });
}

/**
 * @param {string} folder
 * @returns {Tolerance}
 */
export function readTolerance(folder) {
  const path = join(folder, "data.json");
  return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")) : {};
}

/**
 * A data set's inputs or outputs, by the names of the ports at their positions.
 * @param {string} dataSet
 * @param {"input" | "output"} kind
 * @param {{ name: string, optional: boolean }[]} ports
 * @returns {Record<string, Tensor>}
 */
export function readTensors(dataSet, kind, ports) {
  const count = readdirSync(dataSet).filter((name) => name.startsWith(kind)).length;
  const given = ports.filter((port) => !port.optional || count === ports.length);
  assert.equal(count, given.length, `the number of ${kind}s`);
  const read = (position) => decodeTensor(readFileSync(join(dataSet, `${kind}_${position}.pb`)));
  return Object.fromEntries(given.map((port, position) => [port.name, read(position)]));
}

/** @param {number} bits */
function widenF16(bits) {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  if (exponent === 31) {
    return fraction === 0 ? sign * Infinity : NaN;
  }
  return sign * (exponent === 0 ? fraction * 2 ** -14 : (1 + fraction) * 2 ** (exponent - 15));
}

/**
 * @param {Tensor} tensor
 * @returns {ArrayLike<number> | undefined} Its values, if they are floats.
 */
function floats({ type, data }) {
  switch (type) {
    case "f64":
    case "f32":
      return data;
    case "f16":
      return Float32Array.from(data, widenF16);
    case "bf16":
      return new Float32Array(Uint32Array.from(data, (bits) => bits << 16).buffer);
    default:
      return undefined;
  }
}

/**
 * @param {Record<string, Tensor>} outputs
 * @param {Record<string, Tensor>} expected
 * @param {Tolerance} tolerance
 */
export function assertClose(outputs, expected, { atol = 1e-7, rtol = 1e-3, l2 }) {
  for (const [name, tensor] of Object.entries(expected)) {
    assert.deepEqual([outputs[name].type, outputs[name].shape], [tensor.type, tensor.shape], name);
    const got = floats(outputs[name]);
    const want = floats(tensor);
    if (want === undefined) {
      assert.deepEqual(outputs[name].data, tensor.data, name);
      continue;
    }
    let error = 0;
    let norm = 0;
    for (let index = 0; index < want.length; index++) {
      const difference = Math.abs(got[index] - want[index]);
      const isFinite = Number.isFinite(want[index]);
      if (isFinite ? !(difference <= atol + rtol * Math.abs(want[index])) : !Object.is(got[index], want[index])) {
        assert.fail(`${name}[${index}] is ${got[index]}, not ${want[index]}`);
      }
      if (isFinite) {
        error += difference ** 2;
        norm += want[index] ** 2;
      }
    }
    assert.ok(l2 === undefined || error <= l2 ** 2 * norm, `${name}: the l2 error is ${Math.sqrt(error / norm)}`);
  }
}
