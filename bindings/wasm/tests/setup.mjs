// Loads the package that `cargo xtask wasm` has built, from the folder that FERRULE_WASM names.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

/** The example page, with the package in `ferrule/`. */
export const site = process.env.FERRULE_WASM;

const ferrule = await import(pathToFileURL(join(site, "ferrule/ferrule.js")));

export const { memory } = ferrule.initSync({ module: readFileSync(join(site, "ferrule/ferrule_bg.wasm")) });
export const { Session, decodeTensor } = ferrule;
