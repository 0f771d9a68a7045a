// The package's interface: types, errors and memory.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import test from "node:test";

import { Session, decodeTensor, memory, site } from "./setup.mjs";

const upscaler = readFileSync(join(site, "upscaler.onnx"));

/**
 * A field of protobuf. A number, and the length of any other value, must be below 128.
 * @param {number} tag
 * @param {number | string | number[]} value
 * @returns {number[]}
 */
function field(tag, value) {
  return typeof value === "number" ? [tag << 3, value] : [(tag << 3) | 2, value.length, ...Buffer.from(value)];
}

/**
 * A model of one node with the output `y`.
 * @param {string} operator
 * @param {Record<string, number>} inputs The number that ONNX gives each one's type. `y` has that of the first.
 * @returns {Session}
 */
function oneNode(operator, inputs) {
  const port = (name, type) => [...field(1, name), ...field(2, field(1, field(1, type)))];
  const node = [...Object.keys(inputs).flatMap((name) => field(1, name)), ...field(2, "y"), ...field(4, operator)];
  const ports = Object.entries(inputs).flatMap(([name, type]) => field(11, port(name, type)));
  const graph = [...field(1, node), ...ports, ...field(12, port("y", Object.values(inputs)[0]))];
  return new Session(new Uint8Array([...field(1, 10), ...field(7, graph), ...field(8, field(2, 21))]));
}

/**
 * @param {number} height
 * @param {number} width
 */
function grey(height, width) {
  return { shape: [1, 3, height, width], data: new Float32Array(3 * height * width).fill(0.5) };
}

test("a session describes its model, and takes any size", () => {
  const session = new Session(new Uint8Array(upscaler).buffer);
  const [{ name, type, shape }] = session.inputs;
  assert.deepEqual([name, type, shape[1], typeof shape[2]], ["image", "f32", 3, "string"]);
  assert.equal(session.outputs[0].name, "upscaled");
  assert.deepEqual(session.run({ image: grey(20, 30) }).upscaled.shape, [1, 3, 60, 90]);
  assert.deepEqual(session.run({ image: grey(1, 7) }).upscaled.shape, [1, 3, 3, 21]);
});

test("every kind of array goes in and comes out", () => {
  const tensors = [
    [1, "f32", Float32Array.of(1e-40, -Infinity)],
    [2, "u8", Uint8Array.of(0, 255)],
    [3, "i8", Int8Array.of(-128, 127)],
    [4, "u16", Uint16Array.of(1, 65535)],
    [5, "i16", Int16Array.of(-32768, 1)],
    [6, "i32", Int32Array.of(-1, 2 ** 31 - 1)],
    [7, "i64", BigInt64Array.of(-1n, 2n ** 60n + 1n)],
    [8, "string", ["", "é🙂"]],
    [9, "bool", Uint8Array.of(1, 0)],
    [10, "f16", Uint16Array.of(0x3c00, 1)],
    [11, "f64", Float64Array.of(0.1, 1e300)],
    [12, "u32", Uint32Array.of(0, 2 ** 32 - 1)],
    [13, "u64", BigUint64Array.of(0n, 2n ** 64n - 1n)],
    [16, "bf16", Uint16Array.of(0x3f80, 0xc000)],
    [21, "u4", Uint8Array.of(0x7f)],
  ];
  for (const [number, type, data] of tensors) {
    const x = { type, shape: [2], data };
    assert.deepEqual(oneNode("Identity", { x: number }).run({ x }), { y: x });
  }
});

test("only the viewed part of a buffer is read, and an output outlives later runs", () => {
  const session = oneNode("Neg", { x: 1 });
  const { y } = session.run({ x: { shape: [2], data: Float32Array.of(1, 2, 3, 4).subarray(1, 3) } });
  session.run({ x: { shape: [2 ** 24], data: new Float32Array(2 ** 24) } });
  session.free();
  assert.deepEqual(y.data, Float32Array.of(-2, -3));
});

test("bad input is an error that names the cause, and the session goes on", () => {
  const session = new Session(upscaler);
  const image = grey(4, 4);
  const transferred = grey(4, 4);
  structuredClone(transferred.data, { transfer: [transferred.data.buffer] });
  const cases = [
    [undefined, /must be an object/],
    [[image], /must be an object/],
    [{}, /image/],
    [{ picture: image }, /picture/],
    [{ image: null }, /"image" is not a tensor.*shape/],
    [{ image: { ...image, shape: [1, 3, -4, 4] } }, /whole numbers/],
    [{ image: { ...image, shape: [1, 3, 4.5, 4] } }, /whole numbers/],
    [{ image: { ...image, shape: [1, 3, 2 ** 32 + 4, 4] } }, /whole numbers/],
    [{ image: { ...image, shape: [1, 3, 4, 5] } }, /\[1, 3, 4, 5\]/],
    [{ image: { ...image, shape: [2 ** 30 + 1, 3, 4, 4] } }, /1073741825/],
    [{ image: { ...image, shape: [1, 4, 3, 4] } }, /\[1, 4, 3, 4\]/],
    [{ image: { ...image, data: [...image.data] } }, /typed array/],
    [{ image: { ...image, data: Float64Array.from(image.data) } }, /f64/],
    [{ image: { ...image, type: "float32" } }, /"float32".*f32/],
    [{ image: { ...image, type: "f16" } }, /array of u16/],
    [{ image: transferred }, /192 bytes, but 0/],
  ];
  for (const [inputs, message] of cases) {
    assert.throws(() => session.run(inputs), { name: "Error", message });
  }
  assert.deepEqual(session.run({ image }).upscaled.shape, [1, 3, 12, 12]);
  assert.throws(() => new Session("upscaler.onnx"), /ArrayBuffer or a Uint8Array/);
  assert.throws(() => new Session(upscaler.subarray(0, 5000)), /truncated/);
  assert.throws(() => new Session(upscaler, { threads: 2 }), /"threads"/);
  assert.throws(() => new Session(upscaler, { externalData: { "a.bin": 1 } }), /"a.bin"/);
  assert.throws(() => decodeTensor(Uint8Array.of(255)), /tensor/);
  assert.throws(() => oneNode("Unheard", { x: 1 }), /Unheard/);
});

test("freed sessions leave no memory behind", () => {
  const cycle = () => {
    const session = new Session(upscaler);
    session.run({ image: grey(64, 64) });
    session.free();
  };
  cycle();
  const before = memory.buffer.byteLength;
  // Each cycle takes over a megabyte, so a leak would outgrow all that the memory has to spare.
  for (let count = 0; count < before / 2 ** 20; count++) {
    cycle();
  }
  assert.equal(memory.buffer.byteLength, before);
});

test("an index beyond 32 bits is out of range", () => {
  const x = { shape: [2], data: Float32Array.of(1, 2) };
  for (const operator of ["Gather", "GatherElements"]) {
    const session = oneNode(operator, { x: 1, index: 7 });
    for (const index of [2n ** 32n + 1n, -(2n ** 32n) - 1n]) {
      assert.throws(() => session.run({ x, index: { shape: [1], data: BigInt64Array.of(index) } }), /out of range/);
    }
  }
});

test("sizes beyond 32-bit memory are errors, and never wrap", () => {
  const session = oneNode("Expand", { x: 1, shape: 7 });
  const x = { shape: [1], data: Float32Array.of(5) };
  const expand = (...sizes) => session.run({ x, shape: { shape: [2], data: BigInt64Array.from(sizes, BigInt) } }).y;
  for (const sizes of [[2 ** 15, 2 ** 15], [2 ** 16, 2 ** 16], [2 ** 32 + 2, 1], [2 ** 30 + 1, 1], [2 ** 29, 1]]) {
    assert.throws(() => expand(...sizes), { name: "Error", message: /too large|memory|address space|cannot be a size/ });
  }
  assert.deepEqual(expand(2, 1).data, Float32Array.of(5, 5));
  assert.throws(() => new Session(upscaler).run({ image: grey(5000, 5000) }), /address space/);
});
