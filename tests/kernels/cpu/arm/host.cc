// Stands in for TVM's runtime, to run one kernel on regraft's pool under an emulator.
//
//   host KERNEL THREADS ARGUMENT...
//
// An argument is a number, or a tensor as `file,code,bits,size,size...`. The file is written in
// place. Each tensor ends at a guard page. An error's kind and message go to the standard output.
#include <dlfcn.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

static int threads;
static thread_local char* raised;

extern "C" {
int regraft_launch(void*, void*, int);
void regraft_pool_open(int (*)(), int);
void regraft_pool_close();

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  std::string text = std::string(kind) + ": ";
  for (int at = 0; at < count; ++at) text += parts[at];
  raised = strdup(text.c_str());
}
void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}
void TVMFFIErrorMoveFromRaised(void** error) { *error = raised; }
void TVMFFIErrorSetRaised(void* error) { raised = static_cast<char*>(error); }
int TVMFFIObjectDecRef(void*) { return 0; }

// The only function that a kernel looks up is the one that gives the number of threads.
static int CallFunction(void*, TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = threads;
  return 0;
}

void* __TVMFFIFunctionCall = (void*)CallFunction;
void* __TVMFFIHandleInitOnce = (void*)+[](void**, void*) { return 0; };
void* __TVMFFIErrorSetRaisedFromCStr = (void*)TVMFFIErrorSetRaisedFromCStr;
void* __TVMBackendParallelLaunch = (void*)regraft_launch;
void* __TVMBackendAllocWorkspace = (void*)+[](int, int, uint64_t size, int, int) {
  return aligned_alloc(64, size / 64 * 64 + 64);
};
void* __TVMBackendFreeWorkspace = (void*)+[](int, int, void* block) { return free(block), 0; };
}

struct Tensor {
  FILE* file;
  size_t bytes;
  std::vector<int64_t> shape;
  DLTensor view{};

  explicit Tensor(char* description) : file(fopen(strtok(description, ","), "r+b")) {
    auto number = [] { return static_cast<uint8_t>(atoi(strtok(nullptr, ","))); };
    DLDataType dtype{number(), number(), 1};
    bytes = dtype.bits / 8;
    while (char* size = strtok(nullptr, ",")) bytes *= shape.emplace_back(atoll(size));
    size_t page = 1 << 16, room = (bytes / page + 1) * page;
    auto* start = (char*)mmap(nullptr, room + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, room, PROT_READ | PROT_WRITE);
    view = {start + room - bytes, {kDLCPU, 0}, int(shape.size()), dtype, shape.data()};
    if (fread(view.data, 1, bytes, file) != bytes) abort();
  }

  void Save() {
    rewind(file);
    fwrite(view.data, 1, bytes, file);
    fclose(file);
  }
};

int main(int argc, char** argv) {
  auto kernel = (TVMFFISafeCallType)dlsym(RTLD_DEFAULT, argv[1]);
  threads = atoi(argv[2]);
  regraft_pool_open([] { return threads; }, 0);
  std::vector<Tensor*> tensors;
  std::vector<TVMFFIAny> arguments(argc - 3);
  for (int at = 3; at < argc; ++at) {
    TVMFFIAny& argument = arguments[at - 3];
    if (strchr(argv[at], ',')) {
      argument.type_index = kTVMFFIDLTensorPtr;
      argument.v_ptr = &tensors.emplace_back(new Tensor(argv[at]))->view;
    } else {
      argument.type_index = kTVMFFIInt;
      argument.v_int64 = atoll(argv[at]);
    }
  }
  TVMFFIAny result{};
  if (kernel(nullptr, arguments.data(), arguments.size(), &result)) fputs(raised, stdout);
  for (Tensor* tensor : tensors) tensor->Save();
  regraft_pool_close();
}
