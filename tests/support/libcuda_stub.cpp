// A libcuda.so.1 for the real cuda-bindings to load, so that arguments and results really cross
// the C boundary. Work is done at once, in host memory. kernels.cu is compiled in before this.
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

typedef std::vector<std::function<void()>> Graph;
struct Stream { Graph* capture = nullptr; };
struct Block { size_t size; int type; };
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, HOST = 1, DEVICE = 2 };

static std::map<char*, Block> blocks;
static std::mutex guard;
static thread_local int contexts;

static int enqueue(Stream* stream, std::function<void()> work) {
    if (!contexts) return INVALID_CONTEXT;
    if (stream->capture) stream->capture->push_back(work);
    else work();
    return 0;
}

static int allocate(char** address, size_t size, int type) {
    std::lock_guard<std::mutex> lock(guard);
    blocks[*address = (char*)malloc(size)] = {size, type};
    return size ? 0 : INVALID_VALUE;
}

static int release(char* address, int type) {
    std::lock_guard<std::mutex> lock(guard);
    if (blocks[address].type != type) return INVALID_VALUE;
    blocks.erase(address);
    free(address);
    return 0;
}

static int copy(void* to, void* from, size_t size, Stream* stream) {
    return enqueue(stream, [=] { memcpy(to, from, size); });
}

// The calls that need only succeed, and those that need only give a handle.
static int succeed() { return 0; }
static int give_handle(void** handle) { *handle = &blocks; return 0; }

extern "C" {
// tests/support/toy.py's network, for `count` pixels.
void toy(const u8* images, float* logits, i64 count) {
    i64 at = blockIdx.x;
    if (at >= count || blockIdx.y) return;
    const u8* rgb = images + 3 * at;
    logits[at] = 0.03f * rgb[0] + 0.01f * rgb[1] - 0.02f * rgb[2] - 2.5f;
}

size_t blocks_in_use() { return blocks.size(); }

int cuDriverGetVersion(int* version) { *version = atoi(getenv("STUB_CUDA_VERSION")); return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int length, int) { strncpy(name, "Stub 3090", length); return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = which == 75 ? 8 : 6; return 0; }
int cuCtxPushCurrent(void* context) { contexts++; return context ? 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent(void** context) { contexts--; return give_handle(context); }
int cuMemAlloc(char** address, size_t size) { return allocate(address, size, DEVICE); }
int cuMemHostAlloc(char** address, size_t size, unsigned) { return allocate(address, size, HOST); }
int cuMemFree(char* address) { return release(address, DEVICE); }
int cuMemFreeHost(char* address) { return release(address, HOST); }
int cuMemGetInfo(size_t* free, size_t* total) { *free = 1L << 34, *total = 3L << 33; return 0; }
int cuStreamCreate(Stream** stream, unsigned) { *stream = new Stream; return 0; }
int cuStreamBeginCapture(Stream* stream, int) { stream->capture = new Graph; return 0; }
int cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, i64) { *runnable = graph; return 0; }

int cuStreamEndCapture(Stream* stream, Graph** graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    return 0;
}

int cuGraphLaunch(Graph* graph, Stream* stream) {
    return enqueue(stream, [=] { for (auto& work : *graph) work(); });
}

int cuMemsetD8Async(void* address, u8 value, size_t size, Stream* stream) {
    return enqueue(stream, [=] { memset(address, value, size); });
}

int cuPointerGetAttribute(int* value, int which, char* address) {
    std::lock_guard<std::mutex> lock(guard);
    for (auto& [start, block] : blocks) {
        if (address < start || address >= start + block.size) continue;
        *value = which == 2 ? block.type : 0;  // its type of memory, or else its GPU
        return 0;
    }
    return INVALID_VALUE;
}

int cuModuleGetFunction(void** kernel, void*, const char* name) {
    return (*kernel = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name)) ? 0 : NOT_FOUND;
}

int cuLaunchKernel(Kernel kernel, unsigned gx, unsigned gy, unsigned, unsigned bx, unsigned by,
                   unsigned, unsigned, Stream* stream, i64** parameters, void**) {
    int count = (void*)kernel == (void*)toy ? 3 : (void*)kernel == (void*)enlarge ? 9 : 10;
    std::vector<i64> arguments(10);
    for (int n = 0; n < count; n++) arguments[n] = *parameters[n];
    return enqueue(stream, [=]() mutable { launch(kernel, gx * bx, gy * by, arguments.data()); });
}

int cuGetProcAddress_v2(const char* name, void** function, int, i64, int*) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    for (auto known : {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"})
        if (!strcmp(name, known)) *function = (void*)copy;
    for (auto known : {"cuDevicePrimaryCtxRetain", "cuEventCreate", "cuModuleLoadData"})
        if (!strcmp(name, known)) *function = (void*)give_handle;
    for (auto known : {"cuInit", "cuDevicePrimaryCtxRelease", "cuModuleUnload", "cuStreamDestroy",
                       "cuStreamSynchronize", "cuStreamWaitEvent", "cuEventRecord",
                       "cuEventSynchronize", "cuEventDestroy", "cuGraphDestroy",
                       "cuGraphExecDestroy"})
        if (!strcmp(name, known)) *function = (void*)succeed;
    return *function ? 0 : NOT_FOUND;
}
}
