// Enough of libcuda for Triton's launchers to run without a GPU. It keeps the last launch.

#include <stdint.h>
#include <string.h>

typedef struct {
  unsigned grid[3], block[3], shared;
  void* stream;
  int* attributes;
  unsigned attribute_count;
} Config;

// The grid, the threads, the stream, whether it is cooperative, and then four 8-byte parameters.
uint64_t last_launch[10];

int cuLaunchKernelEx(Config* config, void* function, void** parameters, void** extra) {
  for (int i = 0; i < 3; i++) last_launch[i] = config->grid[i];
  last_launch[3] = config->block[0];
  last_launch[4] = (uint64_t)config->stream;
  last_launch[5] = config->attribute_count > 0 && config->attributes[0] == 2;
  for (int i = 0; i < 4; i++) memcpy(&last_launch[6 + i], parameters[i], 8);
  return 0;
}

#define GIVES(name, type, value) \
  int name(type* out, uint64_t a, uint64_t b) { return *out = (value), 0; }

GIVES(cuPointerGetAttribute, uint64_t, b)
GIVES(cuCtxGetCurrent, uint64_t, 1)
GIVES(cuModuleLoadData, uint64_t, 1)
GIVES(cuModuleGetFunction, uint64_t, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 48 * 1024)
GIVES(cuFuncGetAttribute, int, 1024)

int cuModuleUnload(void* module) { return 0; }
