// ferrule's C interface. `cargo xtask c-header` generates this file from bindings/c/src.
//
// Errors
//   Every call that can fail returns a FerruleStatus, and ferrule_message() then names the cause. A call that fails
//   sets each handle that it would have made to NULL. No call unwinds into its caller.
//
// Handles
//   A device, session, module, function, buffer or interrupt is a handle, which its release call frees. Handles may be
//   released in any order: each keeps alive what it needs. A handle that is NULL, released already or of another kind
//   gives FERRULE_STATUS_ARGUMENT, also in a release call.
//
// Other pointers
//   Each must be NULL or valid for the size that goes with it, and is used only during the call. NULL is an error
//   unless that size is 0 or the call says otherwise. Text is UTF-8, and ends with a zero byte.
//
// Threads
//   Every call is thread-safe, on the same handles too. Handles are immutable, and calls of one function run side by
//   side and share its weights. A call that has begun completes even if another thread releases its handles. Each
//   thread has its own message.

#ifndef FERRULE_H
#define FERRULE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call ended. `ferrule_message` names the cause of anything but success.
enum FerruleStatus
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Success.
  FERRULE_STATUS_OK = 0,
  // A handle, a pointer, a name or a size is wrong, or the inputs do not fit the function.
  FERRULE_STATUS_ARGUMENT = 1,
  // A model cannot be read, or breaks its format's rules.
  FERRULE_STATUS_MODEL = 2,
  // The request is valid, but ferrule or the device does not support it.
  FERRULE_STATUS_UNSUPPORTED = 3,
  // The device is absent, or has failed.
  FERRULE_STATUS_DEVICE = 4,
  // The host or the device has run out of memory.
  FERRULE_STATUS_MEMORY = 5,
  // A bug in ferrule.
  FERRULE_STATUS_BUG = 6,
  // The device is gone. Release what was made on it, and create it again.
  FERRULE_STATUS_DEVICE_LOST = 7,
  // The call needs more memory than the session's budget has left.
  FERRULE_STATUS_OVER_BUDGET = 8,
  // The session's timeout, or an interrupt's deadline, has passed.
  FERRULE_STATUS_DEADLINE_PASSED = 9,
  // An interrupt was cancelled.
  FERRULE_STATUS_CANCELLED = 10,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum FerruleStatus FerruleStatus;
#else
typedef int32_t FerruleStatus;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The type of a tensor's elements, numbered as in ONNX. A `BOOL` takes one byte. Types narrower than a byte are packed,
// the first element in the lowest bits.
enum FerruleType
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The model does not declare one.
  FERRULE_TYPE_UNKNOWN = 0,
  FERRULE_TYPE_F32 = 1,
  FERRULE_TYPE_U8 = 2,
  FERRULE_TYPE_I8 = 3,
  FERRULE_TYPE_U16 = 4,
  FERRULE_TYPE_I16 = 5,
  FERRULE_TYPE_I32 = 6,
  FERRULE_TYPE_I64 = 7,
  FERRULE_TYPE_BOOL = 9,
  FERRULE_TYPE_F16 = 10,
  FERRULE_TYPE_F64 = 11,
  FERRULE_TYPE_U32 = 12,
  FERRULE_TYPE_U64 = 13,
  FERRULE_TYPE_BF16 = 16,
  FERRULE_TYPE_F8E4M3FN = 17,
  FERRULE_TYPE_F8E4M3FNUZ = 18,
  FERRULE_TYPE_F8E5M2 = 19,
  FERRULE_TYPE_F8E5M2FNUZ = 20,
  FERRULE_TYPE_U4 = 21,
  FERRULE_TYPE_I4 = 22,
  FERRULE_TYPE_F4E2M1 = 23,
  FERRULE_TYPE_F8E8M0 = 24,
  FERRULE_TYPE_U2 = 25,
  FERRULE_TYPE_I2 = 26,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum FerruleType FerruleType;
#else
typedef int32_t FerruleType;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The flags of `ferrule_session_create`. Combine them with `|`.
enum FerruleFlag
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // An operator that the device cannot run is an error, and does not fall back to the CPU.
  FERRULE_FLAG_STRICT = 1,
  // Matmuls and convolutions may use f16 operands.
  FERRULE_FLAG_HALF = 2,
  // Autotuning: the first call with new sizes times a few candidates for each kernel. Results are cached on disk.
  FERRULE_FLAG_TUNE = 4,
  // Matmuls, convolutions and attention may use bf16 operands. It cannot be combined with the flag for f16.
  FERRULE_FLAG_BF16 = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum FerruleFlag FerruleFlag;
#else
typedef uint32_t FerruleFlag;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// An immutable, dense, row-major tensor on a device. A function on another device takes a copy of it in each call.
typedef struct FerruleBuffer FerruleBuffer;

// An open device, with the CPU as the fallback for what it cannot run.
typedef struct FerruleDevice FerruleDevice;

// A function of a module, compiled for a session's device.
typedef struct FerruleFunction FerruleFunction;

// A cancel handle, which may have a deadline. Make one for each request: once it has fired, it cannot be reset.
typedef struct FerruleInterrupt FerruleInterrupt;

// Named functions that are not compiled for any device: a `.ferrule` module, or an ONNX model as the function "main".
typedef struct FerruleModule FerruleModule;

// A device, and how functions are compiled for it.
typedef struct FerruleSession FerruleSession;

// A buffer's element type and shape.
typedef struct {
  // The type of its elements.
  FerruleType element;
  // The number of its axes.
  size_t rank;
  // The size of each axis. Valid until the buffer is released.
  const int64_t *shape;
  // The bytes of all elements.
  size_t bytes;
} FerruleBufferInfo;

// Describes a device.
typedef struct {
  // What `ferrule_device_create` takes, such as "cpu" or "vulkan:0".
  char id[32];
  // The hardware's name, truncated to fit.
  char name[128];
  // Its memory in bytes, or 0 if that is not known.
  uint64_t total_memory;
  // The bytes that could still be allocated, or 0 if that is not known.
  uint64_t free_memory;
  // Whether it is a real GPU: neither the CPU nor a software driver.
  bool is_gpu;
  // Whether it runs 16-bit floats.
  bool has_f16;
  // Whether it runs 64-bit floats.
  bool has_f64;
} FerruleDeviceInfo;

// An input or an output, as the model declares it. The pointers are valid until the function is released.
typedef struct {
  // Its name.
  const char *name;
  // The type of its elements.
  FerruleType element;
  // The number of its axes, or -1 if that is not declared.
  int32_t rank;
  // The size of each axis, or -1 where it is dynamic.
  const int64_t *shape;
  // Whether it may be NULL in a call.
  bool optional;
} FerrulePort;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Copies `data` to a new buffer on the device. `element` is a `FerruleType`, and `bytes` must be exactly what that and
// the shape take. A scalar has rank 0.
FerruleStatus ferrule_buffer_create(const FerruleDevice *device,
                                    int32_t element,
                                    const int64_t *shape,
                                    size_t rank,
                                    const void *data,
                                    size_t bytes,
                                    FerruleBuffer **buffer);

// Describes a buffer.
FerruleStatus ferrule_buffer_describe(const FerruleBuffer *buffer, FerruleBufferInfo *info);

// Copies a buffer's elements to `data`. `bytes` must be exactly their size.
FerruleStatus ferrule_buffer_read(const FerruleBuffer *buffer, void *data, size_t bytes);

// Releases a buffer.
FerruleStatus ferrule_buffer_release(FerruleBuffer *buffer);

// Describes up to `capacity` devices, the CPU first, and sets `count` to the number of all devices.
// A missing Vulkan driver is no error.
FerruleStatus ferrule_devices(FerruleDeviceInfo *infos, size_t capacity, size_t *count);

// Opens "auto" (the best real GPU, else the CPU), "cpu", "vulkan", "vulkan:N" or "reference". The CPU gets `threads`
// threads; 0 means one for each physical core.
FerruleStatus ferrule_device_create(const char *name, size_t threads, FerruleDevice **device);

// Describes an open device.
FerruleStatus ferrule_device_describe(const FerruleDevice *device, FerruleDeviceInfo *info);

// Releases a device.
FerruleStatus ferrule_device_release(FerruleDevice *device);

// Finds a module's function by its name, and compiles it for the session's device. That takes time: keep the handle.
FerruleStatus ferrule_function_find(const FerruleSession *session,
                                    const FerruleModule *module,
                                    const char *name,
                                    FerruleFunction **function);

// Gives the number of a function's inputs and of its outputs.
FerruleStatus ferrule_function_counts(const FerruleFunction *function, size_t *inputs, size_t *outputs);

// Describes input number `index`. Inputs are in the model's order, except that the optional ones come last.
FerruleStatus ferrule_function_input(const FerruleFunction *function, size_t index, FerrulePort *port);

// Describes output number `index`.
FerruleStatus ferrule_function_output(const FerruleFunction *function, size_t index, FerrulePort *port);

// Gives the number of the model's nodes that fall back from the session's device to the CPU.
FerruleStatus ferrule_function_fallbacks(const FerruleFunction *function, size_t *nodes);

// Calls a function, and waits for it. An optional input may be NULL, or lie beyond `input_count`.
//
// Each output is a new buffer on the device, which the caller releases and may pass to later calls. An optional one
// that is empty is NULL. The inputs stay as they are. The two arrays must not overlap.
FerruleStatus ferrule_function_call(const FerruleFunction *function,
                                    FerruleBuffer *const *inputs,
                                    size_t input_count,
                                    FerruleBuffer **outputs,
                                    size_t output_count);

// Like `ferrule_function_call`, but fails once `interrupt` fires, unless that is NULL. Other calls go on.
FerruleStatus ferrule_function_call_watched(const FerruleFunction *function,
                                            const FerruleInterrupt *interrupt,
                                            FerruleBuffer *const *inputs,
                                            size_t input_count,
                                            FerruleBuffer **outputs,
                                            size_t output_count);

// Releases a function.
FerruleStatus ferrule_function_release(FerruleFunction *function);

// Makes an interrupt whose deadline is `timeout_ms` from now. With 0 it has none.
FerruleStatus ferrule_interrupt_create(uint64_t timeout_ms, FerruleInterrupt **interrupt);

// Stops the calls that it watches, and does not wait for them. It is not safe in a signal handler.
FerruleStatus ferrule_interrupt_cancel(const FerruleInterrupt *interrupt);

// Releases an interrupt, which does not cancel it.
FerruleStatus ferrule_interrupt_release(FerruleInterrupt *interrupt);

// Loads a `.ferrule` or `.onnx` file. If it is then written to in place, functions keep their answers, and whatever
// needs the file again is an error.
FerruleStatus ferrule_module_from_file(const char *path, FerruleModule **module);

// Loads the content of a `.ferrule` file, or of an `.onnx` file without external data. The bytes are copied.
FerruleStatus ferrule_module_from_memory(const void *data, size_t bytes, FerruleModule **module);

// Gives the number of a module's functions.
FerruleStatus ferrule_module_count(const FerruleModule *module, size_t *count);

// Gives the name of function number `index`, in alphabetical order. It is valid until the module is released.
FerruleStatus ferrule_module_name(const FerruleModule *module, size_t index, const char **name);

// Releases a module.
FerruleStatus ferrule_module_release(FerruleModule *module);

// Makes a session on a device. `flags` is 0 or some `FerruleFlag`s.
FerruleStatus ferrule_session_create(const FerruleDevice *device, uint32_t flags, FerruleSession **session);

// Makes a session like `session`, with these limits instead of its own. 0 or NULL means none.
//
// All functions that are found with it share `budget_bytes` of host and device memory, for their weights, their calls
// and the outputs that are not released yet. Finding one, and each call, may take `timeout_ms`. `interrupt` stops them all.
FerruleStatus ferrule_session_with_limits(const FerruleSession *session,
                                          size_t budget_bytes,
                                          uint64_t timeout_ms,
                                          const FerruleInterrupt *interrupt,
                                          FerruleSession **limited);

// Releases a session.
FerruleStatus ferrule_session_release(FerruleSession *session);

// Why this thread's latest failed call failed. Never NULL; valid until the next call that fails on this thread.
const char *ferrule_message(void);

// The library's version, such as "0.1.0".
const char *ferrule_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRULE_H */
