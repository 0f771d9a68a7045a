// The page: it decodes a picture, has the worker upscale it, and shows both.

const status = document.getElementById("status");
const chooser = document.getElementById("file");
const worker = new Worker("worker.js", { type: "module" });

/**
 * @param {string} id
 * @param {ImageData} picture
 */
function draw(id, picture) {
  const canvas = document.getElementById(id);
  canvas.width = picture.width;
  canvas.height = picture.height;
  canvas.getContext("2d").putImageData(picture, 0, 0);
}

/**
 * @param {Blob} file
 * @returns {Promise<ImageData>}
 */
async function decode(file) {
  const bitmap = await createImageBitmap(file);
  const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, bitmap.width, bitmap.height);
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, bitmap.width, bitmap.height);
}

/** @param {Blob} file */
async function upscale(file) {
  status.textContent = "Upscaling…";
  try {
    const picture = await decode(file);
    draw("original", picture);
    draw("upscaled", new ImageData(picture.width, picture.height));
    worker.postMessage(picture);
  } catch (error) {
    status.textContent = `Failed to read the picture: ${error.message}`;
  }
}

worker.onmessage = ({ data: { picture, milliseconds, error } }) => {
  if (error !== undefined) {
    status.textContent = `Failed to upscale: ${error}`;
    return;
  }
  draw("upscaled", picture);
  status.textContent = `Upscaled to ${picture.width} × ${picture.height} in ${milliseconds.toFixed(0)} ms`;
};

worker.onerror = () => {
  status.textContent = "Failed to start the worker.";
};

chooser.onchange = () => {
  if (chooser.files.length > 0) {
    upscale(chooser.files[0]);
  }
};

const sample = await fetch("lighthouse.png");
await upscale(await sample.blob());
