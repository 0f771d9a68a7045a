// Runs the cases that FERRULE_CASES lists, as PATH would. Each entry is a case, or a folder of them.

import assert from "node:assert/strict";
import { existsSync, readdirSync } from "node:fs";
import { basename, delimiter, join } from "node:path";
import test from "node:test";

import { assertClose, openCase, readTensors, readTolerance } from "./case.mjs";

/** @param {string} folder */
function check(folder) {
  const session = openCase(folder);
  try {
    const dataSets = readdirSync(folder).filter((name) => name.startsWith("test_data_set_"));
    assert.notEqual(dataSets.length, 0, "it has no data set");
    for (const name of dataSets) {
      const outputs = session.run(readTensors(join(folder, name), "input", session.inputs));
      assertClose(outputs, readTensors(join(folder, name), "output", session.outputs), readTolerance(folder));
    }
  } finally {
    session.free();
  }
}

for (const entry of process.env.FERRULE_CASES.split(delimiter)) {
  test(basename(entry), () => {
    const folders = [entry, ...readdirSync(entry).map((name) => join(entry, name))];
    const cases = folders.filter((folder) => existsSync(join(folder, "model.onnx")));
    assert.notEqual(cases.length, 0, "it has no case");
    const failures = [];
    for (const folder of cases) {
      try {
        check(folder);
      } catch (error) {
        failures.push(`${basename(folder)}: ${error.message}`);
      }
    }
    assert.equal(failures.length, 0, failures.join("\n"));
  });
}
