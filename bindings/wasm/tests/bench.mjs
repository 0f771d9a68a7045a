// node bench.mjs CASE…: times the first data set of each case beside onnxruntime-web, on one thread each.
// The two take turns, so that both meet the same noise, and both must give the expected outputs.

import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, join } from "node:path";

import { assertClose, openCase, readTensors, readTolerance } from "./case.mjs";

const ort = createRequire(import.meta.url)("onnxruntime-web");
ort.env.wasm.numThreads = 1;

/** The engine first runs code that it has compiled in haste, and optimises it meanwhile. */
const WARM_UP_MILLISECONDS = 3000;
const ROUNDS = 21;

/**
 * @param {() => unknown} run
 * @returns {Promise<number>}
 */
async function milliseconds(run) {
  const start = performance.now();
  await run();
  return performance.now() - start;
}

/** @param {number[]} times */
function median(times) {
  return times.toSorted((a, b) => a - b)[times.length >> 1];
}

/** @param {string} folder */
async function compare(folder) {
  const session = openCase(folder);
  const peer = await ort.InferenceSession.create(readFileSync(join(folder, "model.onnx")), {
    executionProviders: ["wasm"],
    graphOptimizationLevel: "all",
  });
  const dataSet = join(folder, "test_data_set_0");
  const inputs = readTensors(dataSet, "input", session.inputs);
  const expected = readTensors(dataSet, "output", session.outputs);
  const feeds = {};
  for (const [name, { data, shape }] of Object.entries(inputs)) {
    feeds[name] = new ort.Tensor(data, shape);
  }
  const peerOutputs = {};
  for (const [name, { data, dims }] of Object.entries(await peer.run(feeds))) {
    peerOutputs[name] = { type: expected[name].type, shape: dims, data };
  }
  assertClose(peerOutputs, expected, readTolerance(folder));
  assertClose(session.run(inputs), expected, readTolerance(folder));

  const runs = [() => session.run(inputs), () => peer.run(feeds)];
  for (const run of runs) {
    for (let spent = 0; spent < WARM_UP_MILLISECONDS; ) {
      spent += await milliseconds(run);
    }
  }
  const times = [[], []];
  for (let round = 0; round < ROUNDS; round++) {
    for (const [side, run] of runs.entries()) {
      times[side].push(await milliseconds(run));
    }
  }
  const [ours, theirs] = times.map(median);
  console.log(`| ${basename(folder)} | ${ours.toFixed(1)} | ${theirs.toFixed(1)} | ${(theirs / ours).toFixed(2)} |`);
  session.free();
  await peer.release();
}

console.log(`Node.js ${process.versions.node}, onnxruntime-web ${ort.env.versions.web}, medians of ${ROUNDS} runs\n`);
console.log("| Model | ferrule, ms | onnxruntime-web, ms | Speed-up |\n| --- | --: | --: | --: |");
for (const folder of process.argv.slice(2)) {
  await compare(folder);
}
