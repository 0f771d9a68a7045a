// Trains a linear model from a module file, whose function "train_step" is forward pass, gradients and update in one:
// (w, b, X, y) -> (new w, new b, loss). The parameters stay on the device from step to step.
//
//     cc train.c -o train $(pkg-config --cflags --libs ferrule)
//     ./train MODULE [DEVICE]

#include <stdio.h>
#include <stdlib.h>

#include <ferrule.h>

enum { STEPS = 10 };
enum { W, B, X, Y, INPUTS };
enum { NEW_W, NEW_B, LOSS, OUTPUTS };

static const float GOOD_LOSS = 0.1f;

static void check(FerruleStatus status) {
    if (status != FERRULE_STATUS_OK) {
        fprintf(stderr, "error: %s\n", ferrule_message());
        exit(EXIT_FAILURE);
    }
}

static FerruleFunction *load(const char *path, const FerruleDevice *device) {
    FerruleSession *session;
    FerruleModule *module;
    FerruleFunction *function;
    check(ferrule_session_create(device, FERRULE_FLAG_STRICT, &session));
    check(ferrule_module_from_file(path, &module));
    check(ferrule_function_find(session, module, "train_step", &function));
    check(ferrule_module_release(module));
    check(ferrule_session_release(session));
    return function;
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: train MODULE [DEVICE]\n");
        return 2;
    }
    FerruleDevice *device;
    FerruleDeviceInfo info;
    check(ferrule_device_create(argc == 3 ? argv[2] : "auto", 0, &device));
    check(ferrule_device_describe(device, &info));
    FerruleFunction *step = load(argv[1], device);

    float w[] = {4, 4, 5}, b = 2, loss = 0;
    const float x[] = {1, 1, 1}, y[] = {14};
    FerruleBuffer *inputs[INPUTS], *outputs[OUTPUTS];
    check(ferrule_buffer_create(device, FERRULE_TYPE_F32, (int64_t[]){3}, 1, w, sizeof w, &inputs[W]));
    check(ferrule_buffer_create(device, FERRULE_TYPE_F32, NULL, 0, &b, sizeof b, &inputs[B]));
    check(ferrule_buffer_create(device, FERRULE_TYPE_F32, (int64_t[]){1, 3}, 2, x, sizeof x, &inputs[X]));
    check(ferrule_buffer_create(device, FERRULE_TYPE_F32, (int64_t[]){1}, 1, y, sizeof y, &inputs[Y]));
    printf("Training on %s (%s)\n", info.id, info.name);
    printf("Starting from weights %.6f %.6f %.6f and bias %.6f\n", w[0], w[1], w[2], b);

    for (int i = 0; i < STEPS; i++) {
        check(ferrule_function_call(step, inputs, INPUTS, outputs, OUTPUTS));
        check(ferrule_buffer_read(outputs[NEW_W], w, sizeof w));
        check(ferrule_buffer_read(outputs[NEW_B], &b, sizeof b));
        check(ferrule_buffer_read(outputs[LOSS], &loss, sizeof loss));
        printf("Weights: %.6f %.6f %.6f Bias: %.6f Loss: %.6f\n", w[0], w[1], w[2], b, loss);

        check(ferrule_buffer_release(inputs[W]));
        check(ferrule_buffer_release(inputs[B]));
        check(ferrule_buffer_release(outputs[LOSS]));
        inputs[W] = outputs[NEW_W];
        inputs[B] = outputs[NEW_B];
    }

    for (int i = 0; i < INPUTS; i++) {
        check(ferrule_buffer_release(inputs[i]));
    }
    check(ferrule_function_release(step));
    check(ferrule_device_release(device));
    if (!(loss <= GOOD_LOSS)) {
        fprintf(stderr, "error: the last loss, %.6f, is not within %.1f\n", loss, GOOD_LOSS);
        return EXIT_FAILURE;
    }
    printf("Training succeeded.\n");
    return EXIT_SUCCESS;
}
