/* Runs the demo model in ONNX Runtime with ferrule as its provider, and compares that with ONNX Runtime by itself.
 *
 *     cc upscale.c -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o upscale
 *     ./upscale /path/to/libferrule_onnxruntime.so upscaler.onnx cpu
 *
 * The last argument is a device as `ferrule devices` lists it. On Windows, the paths would be wide strings. */

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEIGHT = 20, WIDTH = 30, SCALE = 3, PIXELS = 3 * HEIGHT * WIDTH };

static const char PROVIDER[] = "FerruleExecutionProvider";
static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(EXIT_FAILURE);
    }
}

static const OrtEpDevice *find_device(const OrtEnv *env, const char *name) {
    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t i = 0; i < count; i++) {
        if (strcmp(ort->EpDevice_EpName(devices[i]), PROVIDER) == 0 &&
            strcmp(ort->GetKeyValue(ort->EpDevice_EpMetadata(devices[i]), "device"), name) == 0) {
            return devices[i];
        }
    }
    fprintf(stderr, "ferrule has no device %s\n", name);
    exit(EXIT_FAILURE);
}

/* Without a device, ONNX Runtime runs the model itself. */
static void upscale(OrtEnv *env, const char *model, const OrtEpDevice *device, float *image, float *upscaled) {
    OrtSessionOptions *options;
    check(ort->CreateSessionOptions(&options));
    if (device) {
        const char *keys[] = {"threads"};
        const char *values[] = {"1"};
        check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &device, 1, keys, values, 1));
        /* It is to be an error if ferrule leaves any node. */
        check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));
    }
    OrtSession *session;
    check(ort->CreateSession(env, model, options, &session));

    OrtMemoryInfo *host;
    check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
    const int64_t small[] = {1, 3, HEIGHT, WIDTH};
    const int64_t large[] = {1, 3, SCALE * HEIGHT, SCALE * WIDTH};
    const size_t bytes = PIXELS * sizeof(float);
    const ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    OrtValue *input, *output;
    check(ort->CreateTensorWithDataAsOrtValue(host, image, bytes, small, 4, type, &input));
    check(ort->CreateTensorWithDataAsOrtValue(host, upscaled, SCALE * SCALE * bytes, large, 4, type, &output));
    const char *input_name = "image";
    const char *output_name = "upscaled";
    check(ort->Run(session, NULL, &input_name, (const OrtValue *const *)&input, 1, &output_name, 1, &output));

    ort->ReleaseValue(output);
    ort->ReleaseValue(input);
    ort->ReleaseMemoryInfo(host);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s PROVIDER_LIBRARY MODEL DEVICE\n", argv[0]);
        return EXIT_FAILURE;
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *env;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "upscale", &env));
    check(ort->RegisterExecutionProviderLibrary(env, "ferrule", argv[1]));

    static float image[PIXELS], ours[SCALE * SCALE * PIXELS], theirs[SCALE * SCALE * PIXELS];
    for (int i = 0; i < PIXELS; i++) {
        image[i] = (float)(i % 17) / 16;
    }
    upscale(env, argv[2], find_device(env, argv[3]), image, ours);
    upscale(env, argv[2], NULL, image, theirs);

    check(ort->UnregisterExecutionProviderLibrary(env, "ferrule"));
    ort->ReleaseEnv(env);

    int differing = 0;
    for (int i = 0; i < SCALE * SCALE * PIXELS; i++) {
        const float difference = ours[i] - theirs[i];
        differing += !(difference > -1e-4f && difference < 1e-4f);
    }
    printf("on %s, %d of %d values differ from ONNX Runtime's\n", argv[3], differing, SCALE * SCALE * PIXELS);
    return differing == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
