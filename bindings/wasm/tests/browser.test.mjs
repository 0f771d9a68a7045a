// The example page, in the headless Chromium that FERRULE_CHROMIUM names.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync, readdirSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { extname, join, sep } from "node:path";
import test from "node:test";

import { Session, site } from "./setup.mjs";

const { chromium } = createRequire(import.meta.url)("playwright-core");

const MEDIA_TYPES = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".onnx": "application/octet-stream",
  ".png": "image/png",
  ".wasm": "application/wasm",
};

/** Serves the site's files on the loopback address. */
async function serve() {
  const files = readdirSync(site, { recursive: true }).filter((file) => extname(file) in MEDIA_TYPES);
  const server = createServer((request, response) => {
    const file = files.find((file) => request.url === `/${file.replaceAll(sep, "/")}`);
    if (file === undefined) {
      response.writeHead(404).end();
    } else {
      response.writeHead(200, { "Content-Type": MEDIA_TYPES[extname(file)] }).end(readFileSync(join(site, file)));
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return server;
}

/**
 * What a canvas shows, as a tensor of red, green and blue from 0 to 1.
 * @param {import("playwright-core").Page} page
 * @param {string} selector
 */
async function shown(page, selector) {
  const { width, height, base64 } = await page.locator(selector).evaluate((canvas) => {
    const { width, height, data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return { width, height, base64: btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join("")) };
  });
  const bytes = Buffer.from(base64, "base64");
  const pixels = width * height;
  const value = (_, index) => bytes[4 * (index % pixels) + Math.floor(index / pixels)] / 255;
  return { shape: [1, 3, height, width], data: Float32Array.from({ length: 3 * pixels }, value) };
}

/**
 * Checks that the page shows the model's result for the picture that it shows beside it.
 * @param {import("playwright-core").Page} page
 */
async function assertShowsResult(page) {
  const image = await shown(page, "#original");
  assert.ok(new Set(image.data).size > 100, "the picture is blank");
  const expected = new Session(readFileSync(join(site, "upscaler.onnx"))).run({ image }).upscaled;
  const got = await shown(page, "#upscaled");
  assert.deepEqual(got.shape, expected.shape);
  const isRounded = (value, index) => Math.abs(value - Math.min(Math.max(expected.data[index], 0), 1)) < 0.501 / 255;
  assert.ok(got.data.every(isRounded), "the page shows other pixels");
}

test("the page upscales its sample and a chosen picture, and explains a bad one", async (context) => {
  const server = await serve();
  context.after(() => server.close());
  // No name resolves, so the browser reaches nothing but this server.
  const args = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  const browser = await chromium.launch({ executablePath: process.env.FERRULE_CHROMIUM, args });
  context.after(() => browser.close());
  const page = await browser.newPage();
  page.setDefaultTimeout(120_000);
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  const status = (pattern) => page.getByRole("status").filter({ hasText: pattern }).textContent();
  const choose = (buffer) => page.getByLabel("Picture").setInputFiles({ name: "a.png", mimeType: "image/png", buffer });

  await page.goto(`http://127.0.0.1:${server.address().port}/index.html`);
  assert.match(await status(/Upscaled|Failed/), /^Upscaled to 480 × 360 /);
  await assertShowsResult(page);
  const screenshot = await page.screenshot({ clip: { x: 300, y: 300, width: 201, height: 133 } });

  await choose(Buffer.from("not a picture"));
  assert.match(await status(/Failed/), /^Failed to read the picture/);

  await choose(screenshot);
  assert.match(await status(/Upscaled|Failed to upscale/), /^Upscaled to 603 × 399 /);
  await assertShowsResult(page);
  assert.deepEqual(errors, []);
});
