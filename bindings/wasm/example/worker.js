// Runs the model. A run blocks its thread, so in a worker it leaves the page responsive.

import init, { Session } from "./ferrule/ferrule.js";

/** @returns {Promise<Session>} */
async function load() {
  await init();
  const response = await fetch("upscaler.onnx");
  if (!response.ok) {
    throw new Error(`cannot fetch the model: HTTP ${response.status}`);
  }
  return new Session(await response.arrayBuffer());
}

/**
 * Planes of red, green and blue, from 0 to 1.
 * @param {ImageData} picture
 * @returns {import("./ferrule/ferrule.js").Tensor}
 */
function toTensor({ width, height, data: bytes }) {
  const pixels = width * height;
  const data = new Float32Array(3 * pixels);
  for (let channel = 0; channel < 3; channel++) {
    for (let pixel = 0; pixel < pixels; pixel++) {
      data[channel * pixels + pixel] = bytes[4 * pixel + channel] / 255;
    }
  }
  return { shape: [1, 3, height, width], data };
}

/**
 * @param {import("./ferrule/ferrule.js").Tensor} tensor
 * @returns {ImageData}
 */
function toPicture({ shape: [, , height, width], data }) {
  const pixels = width * height;
  const picture = new ImageData(width, height);
  picture.data.fill(255);
  for (let channel = 0; channel < 3; channel++) {
    for (let pixel = 0; pixel < pixels; pixel++) {
      picture.data[4 * pixel + channel] = 255 * data[channel * pixels + pixel];
    }
  }
  return picture;
}

const loading = load();

onmessage = async ({ data: picture }) => {
  try {
    const session = await loading;
    const start = performance.now();
    const { upscaled } = session.run({ image: toTensor(picture) });
    postMessage({ picture: toPicture(upscaled), milliseconds: performance.now() - start });
  } catch (error) {
    postMessage({ error: error.message });
  }
};
