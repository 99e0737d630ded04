/* A stand-in for libcuda.so.1 that accepts every call and runs nothing, so Triton's own launcher works without a GPU. */
#include <stdint.h>

void (*on_launch)(const void *config, void *function, void **parameters);

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}

static int handle(uintptr_t *out) {
    static uintptr_t last;
    *out = ++last;
    return 0;
}

int cuCtxGetCurrent(uintptr_t *context) { return handle(context); }
int cuDevicePrimaryCtxRetain(uintptr_t *context) { return handle(context); }
int cuModuleLoadData(uintptr_t *module) { return handle(module); }
int cuModuleGetFunction(uintptr_t *function) { return handle(function); }
int cuPointerGetAttribute(uintptr_t *out, int attribute, uintptr_t pointer) { *out = pointer; return 0; }
int cuDeviceGetAttribute(int *out) { *out = 227 << 10; return 0; } /* only the shared memory matters */
int cuFuncGetAttribute(int *out, int attribute) { *out = attribute ? 0 : 1024; return 0; } /* 0 is the most threads */
int cuDriverGetVersion(int *out) { *out = 13000; return 0; }

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetCount) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuInit) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing)
