// The calls of the CUDA runtime, the driver, cuBLAS and NCCL that must answer with more than "success".
// environment.py defines all others, and preloads the result so that it takes the place of NVIDIA's libraries.

#define _GNU_SOURCE
// cuBLAS includes these two for C++ alone, and they need headers that pip does not install.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <cublasLt.h>
#include <cublas_api.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// counters.py reads these, in this order.
struct {
  _Atomic uint64_t launches;  // of any kernel, matmuls and copies on the device too
  _Atomic uint64_t matmuls, matmul_flops, host_syncs;
  _Atomic uint64_t graph_replays, graph_nodes;  // The nodes are those of the last capture.
  _Atomic uint64_t refused_calls;               // calls that a real GPU would answer with an error
  _Atomic uint64_t devices_with_memory;         // a bit for each
} null_gpu_counters;
#define COUNT null_gpu_counters

static __thread cudaError_t last_error;
static __thread int current_device;

static cudaError_t refuse(cudaError_t error) {
  COUNT.refused_calls++;
  return last_error = error;
}

// Streams, events, graphs and modules need only differ from each other.
static cudaError_t new_handle(void *out) {
  static _Atomic uintptr_t next = 0x1000;
  *(uintptr_t *)out = next += 16;
  return cudaSuccess;
}

#define ANSWER(call, statement) call { statement; return 0; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "invalid argument";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
ANSWER(CUresult cuGetErrorString(CUresult error, const char **text), *text = cudaGetErrorString((int)error))

// ---- The card

static struct {
  int count, major, minor, multiprocessors, threads_per_multiprocessor, shared_memory;
  size_t memory;
  char name[128];
} card;

__attribute__((constructor)) static void read_card(void) {
  const char *text = getenv("NULL_GPU_CARD");
  sscanf(text ? text : "", "%d %d %d %d %d %d %zu %127[^\n]", &card.count, &card.major, &card.minor,
         &card.multiprocessors, &card.threads_per_multiprocessor, &card.shared_memory, &card.memory, card.name);
}

static int visible_cards(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : card.count;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrComputeCapabilityMinor: return card.minor;
    case cudaDevAttrMultiProcessorCount: return card.multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.threads_per_multiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.shared_memory;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card.shared_memory + (card.major >= 8 ? 1024 : 0);
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 1 << 16;
    // These only have to be plausible.
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 16;
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .major = card.major,
      .minor = card.minor,
      .totalGlobalMem = card.memory,
      .multiProcessorCount = card.multiprocessors,
      .maxThreadsPerMultiProcessor = card.threads_per_multiprocessor,
      .sharedMemPerBlockOptin = card.shared_memory,
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .unifiedAddressing = 1,
      .cooperativeLaunch = 1,
      .clusterLaunch = card.major >= 9,
      .pciBusID = device,
  };
  strcpy(properties->name, card.name);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device >= visible_cards()) return refuse(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

ANSWER(cudaError_t cudaGetDevice(int *device), *device = current_device)
ANSWER(cudaError_t cudaGetDeviceCount(int *count), *count = visible_cards())
ANSWER(cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device), *value = attribute(which))
ANSWER(cudaError_t cudaDriverGetVersion(int *version), *version = CUDART_VERSION)
ANSWER(cudaError_t cudaRuntimeGetVersion(int *version), *version = CUDART_VERSION)
ANSWER(CUresult cuDriverGetVersion(int *version), *version = CUDART_VERSION)
ANSWER(CUresult cuDeviceGet(CUdevice *device, int number), *device = number)
ANSWER(CUresult cuDeviceGetCount(int *count), *count = visible_cards())
ANSWER(CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device), *value = attribute(which))
ANSWER(CUresult cuCtxGetDevice(CUdevice *device), *device = current_device)
ANSWER(CUresult cuCtxGetCurrent(CUcontext *context), *context = (CUcontext)&card)
ANSWER(CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)&card)
ANSWER(CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active), *flags = 0; *is_active = 1)

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}

// ---- Memory. Device addresses are never mapped, so host code that follows one crashes, as it would on a GPU.

#define FIRST_ADDRESS (UINT64_C(1) << 45)
#define ALIGNMENT (UINT64_C(2) << 20)
#define CONTEXT_BYTES (UINT64_C(600) << 20)

static struct block {
  uint64_t address, size;
  struct block *next;
} *blocks;
static _Atomic uint64_t next_address = FIRST_ADDRESS, used_bytes = CONTEXT_BYTES;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int is_on_device(const void *pointer) {
  return FIRST_ADDRESS <= (uint64_t)pointer && (uint64_t)pointer < next_address;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  // Not counted as refused: torch's allocator frees its cache and asks again.
  if (used_bytes + size > card.memory) return last_error = cudaErrorMemoryAllocation;
  struct block *block = malloc(sizeof *block);
  pthread_mutex_lock(&blocks_lock);
  *block = (struct block){next_address, size, blocks};
  blocks = block;
  next_address += (size / ALIGNMENT + 1) * ALIGNMENT;
  used_bytes += size;
  pthread_mutex_unlock(&blocks_lock);
  COUNT.devices_with_memory |= UINT64_C(1) << current_device;
  *pointer = (void *)block->address;
  return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
  pthread_mutex_lock(&blocks_lock);
  struct block **link = &blocks;
  while (*link && (*link)->address != (uint64_t)pointer) link = &(*link)->next;
  struct block *block = *link;
  if (block) {
    used_bytes -= block->size;
    *link = block->next;
  }
  pthread_mutex_unlock(&blocks_lock);
  free(block);
  return cudaSuccess;
}

ANSWER(cudaError_t cudaMemGetInfo(size_t *unused, size_t *total), *total = card.memory; *unused = *total - used_bytes)
ANSWER(cudaError_t cudaGetSymbolAddress(void **pointer, const void *symbol), *pointer = (void *)FIRST_ADDRESS)
ANSWER(cudaError_t cudaFreeHost(void *pointer), free(pointer))

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  return posix_memalign(pointer, 4096, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

// Whatever is read from the device holds the 64-bit integer 1, over and over. So a test such as `isfinite().all()`
// is true, a token id is valid, and a float, be it an error or a loss, is finite and next to zero.
static void fill_with_ones(char *target, size_t size) {
  memset(target, 0, size);
  for (size_t at = 0; at < size; at += sizeof(int64_t)) target[at] = 1;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (is_on_device(target)) COUNT.launches += is_on_device(source);
  else if (is_on_device(source)) fill_with_ones(target, size);
  else memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  COUNT.host_syncs++;
  return cudaMemcpyAsync(target, source, size, kind, NULL);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (is_on_device(pointer))
    *attributes = (struct cudaPointerAttributes){cudaMemoryTypeDevice, current_device, (void *)pointer};
  return cudaSuccess;
}

// Triton and Inductor ask this of each tensor that they pass to a kernel, and so refuse one that is on the CPU.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (!is_on_device((void *)pointer)) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = pointer;
  else *(int *)value = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : current_device;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr pointer) {
  for (unsigned n = 0; n < count; n++)
    if (cuPointerGetAttribute(values[n], which[n], pointer) != CUDA_SUCCESS)
      memset(values[n], 0, which[n] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? sizeof(CUdeviceptr) : sizeof(int));
  return CUDA_SUCCESS;
}

// ---- Streams, events and CUDA graphs. One capture runs at a time.

static struct {
  cudaStream_t stream;
  int is_active;
  unsigned long long id;
  uint64_t launches_before;
} capture;

static int is_capturing(cudaStream_t stream) { return capture.is_active && stream == capture.stream; }

static cudaError_t wait_for(cudaStream_t stream) {
  COUNT.host_syncs++;
  return is_capturing(stream) ? refuse(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for(capture.stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(NULL); }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return new_handle(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return new_handle(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int order) { return new_handle(stream); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return new_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_handle(event); }
ANSWER(cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority), *priority = 0)
ANSWER(cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest), *least = 0; *greatest = -3)
// Autotuners repeat a kernel until their time is spent, so a long time makes them quick.
ANSWER(cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end), *milliseconds = 100)

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capture = (typeof(capture)){stream, 1, capture.id + 1, COUNT.launches};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capture.is_active = 0;
  COUNT.graph_nodes = COUNT.launches - capture.launches_before;
  return new_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *num_dependencies) {
  if (id) *id = capture.id;
  if (graph) *graph = (cudaGraph_t)&capture;
  if (num_dependencies) *num_dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
  return new_handle(ready);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
  return new_handle(ready);
}

ANSWER(cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count), *count = COUNT.graph_nodes)
ANSWER(cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream), COUNT.graph_replays++)

// ---- Kernels

static cudaError_t launch(dim3 grid, dim3 block, size_t shared_memory) {
  uint64_t threads = (uint64_t)block.x * block.y * block.z;
  int has_work = grid.x && grid.y && grid.z && threads;
  int fits = grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX && threads <= 1024;
  if (has_work && fits && shared_memory <= (size_t)card.shared_memory) {
    COUNT.launches++;
    return cudaSuccess;
  }
  fprintf(stderr, "The null GPU refuses a kernel: grid %u x %u x %u, %lu threads, %zu bytes of shared memory.\n",
          grid.x, grid.y, grid.z, threads, shared_memory);
  return refuse(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_memory,
                             cudaStream_t stream) {
  return launch(grid, block, shared_memory);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return launch(config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream stream, void **arguments,
                        void **extra) {
  launch((dim3){grid_x, grid_y, grid_z}, (dim3){block_x, block_y, block_z}, shared_memory);
  return cudaGetLastError() ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
  return cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, NULL, arguments, extra);
}

// nvcc turns `kernel<<<...>>>()` into a push, a pop and a launch.
static __thread cudaLaunchConfig_t pushed;

ANSWER(unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream),
       pushed = ((cudaLaunchConfig_t){grid, block, shared_memory, stream}))
ANSWER(cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_memory, cudaStream_t *stream),
       *grid = pushed.gridDim; *block = pushed.blockDim; *shared_memory = pushed.dynamicSmemBytes;
       *stream = pushed.stream)
cudaError_t __cudaGetKernel(void **handle, const void *kernel) { return new_handle(handle); }
void *__cudaRegisterFatBinary(void *binary) { return &pushed; }

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_memory,
                               cudaStream_t stream) {
  return launch(grid, block, shared_memory);
}

#define REGISTERS 32  // of any kernel's thread. Only a real driver knows.

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  int version = 10 * card.major + card.minor;
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = REGISTERS, .ptxVersion = version,
                                            .binaryVersion = version, .maxDynamicSharedSizeBytes = card.shared_memory};
  return cudaSuccess;
}

ANSWER(CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel),
       *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? REGISTERS : 0)
ANSWER(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads,
                                                                          size_t bytes, unsigned flags), *count = 1)
ANSWER(CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction kernel, int threads, size_t bytes),
       *count = 1)
ANSWER(CUresult cuModuleLoad(CUmodule *module, const char *file), new_handle(module))
ANSWER(CUresult cuModuleLoadData(CUmodule *module, const void *image), new_handle(module))
ANSWER(CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name), new_handle(kernel))

// ---- cuBLAS

static cublasStatus_t matmul(uint64_t m, uint64_t n, uint64_t k, uint64_t batches) {
  COUNT.launches++;
  COUNT.matmuls++;
  COUNT.matmul_flops += 2 * m * n * k * batches;
  return CUBLAS_STATUS_SUCCESS;
}

#define GEMM(name, batches, ...)                                                                               \
  cublasStatus_t name(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, \
                      __VA_ARGS__) {                                                                           \
    return matmul(m, n, k, batches);                                                                           \
  }
#define PLAIN(T) const T *alpha, const T *a, int lda, const T *b, int ldb, const T *beta, T *c, int ldc
#define STRIDED(T)                                                                                                  \
  const T *alpha, const T *a, int lda, long long stride_a, const T *b, int ldb, long long stride_b, const T *beta, \
      T *c, int ldc, long long stride_c, int count

GEMM(cublasSgemm_v2, 1, PLAIN(float))
GEMM(cublasDgemm_v2, 1, PLAIN(double))
GEMM(cublasSgemmStridedBatched, count, STRIDED(float))
GEMM(cublasDgemmStridedBatched, count, STRIDED(double))
GEMM(cublasGemmEx, 1, const void *alpha, const void *a, cudaDataType type_a, int lda, const void *b,
     cudaDataType type_b, int ldb, const void *beta, void *c, cudaDataType type_c, int ldc,
     cublasComputeType_t compute, cublasGemmAlgo_t algorithm)
GEMM(cublasGemmStridedBatchedEx, count, const void *alpha, const void *a, cudaDataType type_a, int lda,
     long long stride_a, const void *b, cudaDataType type_b, int ldb, long long stride_b, const void *beta, void *c,
     cudaDataType type_c, int ldc, long long stride_c, int count, cublasComputeType_t compute,
     cublasGemmAlgo_t algorithm)

ANSWER(cublasStatus_t cublasCreate_v2(cublasHandle_t *handle), new_handle(handle))
ANSWER(cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode), *mode = CUBLAS_DEFAULT_MATH)
ANSWER(cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode),
       *mode = CUBLAS_POINTER_MODE_HOST)
size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

// A layout is opaque to its caller, so it can hold the rows and the columns.
ANSWER(cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                                 uint64_t columns, int64_t stride),
       *layout = malloc(sizeof **layout); (*layout)->data[0] = rows; (*layout)->data[1] = columns)
ANSWER(cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout), free(layout))
ANSWER(cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
           cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
           cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t results[], int *found),
       memset(results, 0, sizeof *results); *found = 1)

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t layout_a, const void *b, cublasLtMatrixLayout_t layout_b,
                              const void *beta, const void *c, cublasLtMatrixLayout_t layout_c, void *d,
                              cublasLtMatrixLayout_t layout_d, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  uint64_t m = layout_d->data[0], n = layout_d->data[1];
  return matmul(m, n, m ? layout_a->data[0] * layout_a->data[1] / m : 0, 1);
}

// ---- NCCL. Collectives do nothing, so a rank never waits for another on the device.

ANSWER(ncclResult_t ncclGetVersion(int *version), *version = NCCL_VERSION_CODE)
ANSWER(ncclResult_t ncclCommGetAsyncError(ncclComm_t group, ncclResult_t *error), *error = ncclSuccess)
ANSWER(ncclResult_t ncclCommInitRank(ncclComm_t *group, int size, ncclUniqueId id, int rank), new_handle(group))
ANSWER(ncclResult_t ncclCommInitRankConfig(ncclComm_t *group, int size, ncclUniqueId id, int rank, ncclConfig_t *config),
       new_handle(group))
ANSWER(ncclResult_t ncclCommSplit(ncclComm_t whole, int color, int key, ncclComm_t *group, ncclConfig_t *config),
       new_handle(group))
