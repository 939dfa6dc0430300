/* Preloaded in place of CUDA's driver, so that autograd runs a backward pass on fake CUDA tensors. */

int gpus = 0; /* raised once torch has chosen its guard for a machine without any */

signed char _ZN3c104cuda12device_countEv(void) { return gpus; } /* c10::cuda::device_count() */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}
