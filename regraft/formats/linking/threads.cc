// Runs a library's kernels on regraft's thread pool, also in a process that has only TVM's runtime.
// There the library uses its own copy of kernels/cpu/threads/pool.ll.
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

extern "C" {
int regraft_launch(void* body, void* closure, int tasks);
int regraft_thread_count();
void regraft_pool_open(int (*default_count)(), int worker_count);
void regraft_pool_close();
int TVMFFIEnvModLookupFromImports(void* module, const char* name, TVMFFIObjectHandle* function);

// Where regraft has been imported, TVM's loader puts the pool of the process here.
auto* __regraft_launch = regraft_launch;
}

namespace {

int Cores() {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

// What a container allows, or 0.
int Quota() {
  long time = 0, period = 1;
  if (FILE* file = fopen("/sys/fs/cgroup/cpu.max", "r")) {
    if (fscanf(file, "%ld %ld", &time, &period) != 2) time = 0;
    fclose(file);
  }
  return (time + period - 1) / period;
}

int Setting(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }

int DefaultCount() {
  int cores = Cores(), limits[] = {Setting("TVM_NUM_THREADS"), Setting("OMP_NUM_THREADS"), Quota()};
  for (int limit : limits) {
    if (limit > 0) return limit < cores ? limit : cores;
  }
  return cores;
}

int ThreadCount(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = regraft_thread_count();
  return 0;
}

TVMFFIObjectHandle thread_count;

int Launch(void* body, void* closure, int tasks) { return __regraft_launch(body, closure, tasks); }

// TVM's own function of that name would start TVM's pool.
int LookUp(void* module, const char* name, TVMFFIObjectHandle* function) {
  if (__regraft_launch != regraft_launch || strcmp(name, "runtime.NumThreads")) {
    return TVMFFIEnvModLookupFromImports(module, name, function);
  }
  *function = thread_count;
  return 0;
}

__attribute__((constructor)) void OnLoad() {
  regraft_pool_open(DefaultCount, 0);
  TVMFFIFunctionCreate(nullptr, ThreadCount, nullptr, &thread_count);
}

__attribute__((destructor)) void OnUnload() {
  regraft_pool_close();
  TVMFFIObjectDecRef(thread_count);
}

}  // namespace

// Kernels call through these. They are hidden, so that TVM's loader leaves them as they are.
extern "C" {
__attribute__((visibility("hidden"))) auto* __TVMBackendParallelLaunch = Launch;
__attribute__((visibility("hidden"))) auto* __TVMFFIEnvModLookupFromImports = LookUp;
}
