; Makes the pool of pool.ll that of the process. These functions follow TVM's calling convention.

%Any = type { i32, i32, i64 }   ; TVMFFIAny: a type, padding and a value

@launch_of_tvm = internal constant [27 x i8] c"__TVMBackendParallelLaunch\00"
@launch_of_libraries = internal constant [17 x i8] c"__regraft_launch\00"

; Takes the arguments of `regraft_pool_open`. TVM fills in both symbols in each module that it loads.
define i32 @__tvm_ffi_install(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %default_count.at = getelementptr %Any, ptr %arguments, i32 0, i32 2
  %worker_count.at = getelementptr %Any, ptr %arguments, i32 1, i32 2
  %default_count = load ptr, ptr %default_count.at
  %wide = load i64, ptr %worker_count.at
  %worker_count = trunc i64 %wide to i32
  call void @regraft_pool_open(ptr %default_count, i32 %worker_count)
  call i32 @pthread_key_create(ptr @openmp_key, ptr null)
  call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @launch_of_tvm, ptr @launch_on_either)
  call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @launch_of_libraries, ptr @launch_on_either)
  ret i32 0
}

define i32 @__tvm_ffi_thread_count(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %threads = call i32 @regraft_thread_count()
  %wide = sext i32 %threads to i64
  %integer = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %wide, 2
  store %Any %integer, ptr %result
  ret i32 0
}

define i32 @__tvm_ffi_set_thread_count(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %threads.at = getelementptr %Any, ptr %arguments, i32 0, i32 2
  %wide = load i64, ptr %threads.at
  %threads = trunc i64 %wide to i32
  call void @set_thread_count(i32 %threads)
  ret i32 0
}

declare i32 @TVMFFIEnvModRegisterContextSymbol(ptr, ptr)
