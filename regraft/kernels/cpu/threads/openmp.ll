; Runs a launch on the threads of an OpenMP runtime, if the calling thread has asked for that.
;
; After a parallel region those threads spin for milliseconds, and would take the cores from ours.

%OpenMp = type {
  ptr,              ; 0 GOMP_parallel, which LLVM's and Intel's runtimes have too
  ptr,              ; 1 omp_get_thread_num
  ptr               ; 2 omp_get_num_threads
}
%Region = type {
  %Job,             ; 0 job
  ptr,              ; 1 runtime
  ptr               ; 2 errors, one for each task
}

; The key of each calling thread's runtime, which is null for the pool.
@openmp_key = internal global i64 0

define i32 @__tvm_ffi_set_openmp(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  %runtime.at = getelementptr %Any, ptr %arguments, i32 0, i32 2
  %runtime = load ptr, ptr %runtime.at
  %key = load i64, ptr @openmp_key
  call i32 @pthread_setspecific(i64 %key, ptr %runtime)
  ret i32 0
}

define internal i32 @launch_on_either(ptr %body, ptr %closure, i32 %unused) {
entry:
  %key = load i64, ptr @openmp_key
  %runtime = call ptr @pthread_getspecific(i64 %key)
  %is_ours = icmp eq ptr %runtime, null
  br i1 %is_ours, label %pool, label %openmp
pool:
  %status = call i32 @regraft_launch(ptr %body, ptr %closure, i32 0)
  ret i32 %status
openmp:
  %size = call i32 @regraft_thread_count()
  %region = alloca %Region
  %errors = alloca ptr, i32 %size
  %region.1 = insertvalue %Region zeroinitializer, i32 %size, 0, 0, 1
  %region.2 = insertvalue %Region %region.1, ptr %body, 0, 1
  %region.3 = insertvalue %Region %region.2, ptr %closure, 0, 2
  %region.4 = insertvalue %Region %region.3, ptr %runtime, 1
  %region.5 = insertvalue %Region %region.4, ptr %errors, 2
  store %Region %region.5, ptr %region
  %parallel = load ptr, ptr %runtime
  call void %parallel(ptr @run_own_tasks, ptr %region, i32 %size, i32 0)
  br label %each
each:
  %task = phi i32 [0, %openmp], [%following, %keep]
  %has_more = icmp slt i32 %task, %size
  br i1 %has_more, label %keep, label %done
keep:
  %error.at = getelementptr ptr, ptr %errors, i32 %task
  %error = load ptr, ptr %error.at
  store ptr null, ptr %error.at
  call void @keep_first(ptr %errors, ptr %error)
  %following = add i32 %task, 1
  br label %each
done:
  %outcome = call i32 @raise_if_any(ptr %errors)
  ret i32 %outcome
}

; The runtime may grant fewer threads than there are tasks, as it does inside another region.
define internal void @run_own_tasks(ptr %region) {
entry:
  %fields = load %Region, ptr %region
  %size = extractvalue %Region %fields, 0, 0, 1
  %runtime.at = extractvalue %Region %fields, 1
  %errors = extractvalue %Region %fields, 2
  %runtime = load %OpenMp, ptr %runtime.at
  %get_number = extractvalue %OpenMp %runtime, 1
  %get_count = extractvalue %OpenMp %runtime, 2
  %first = call i32 %get_number()
  %step = call i32 %get_count()
  br label %each
each:
  %task = phi i32 [%first, %entry], [%following, %run]
  %has_more = icmp slt i32 %task, %size
  br i1 %has_more, label %run, label %done
run:
  %error.at = getelementptr ptr, ptr %errors, i32 %task
  call void @run(ptr %region, i32 %task, ptr %error.at)
  %following = add i32 %task, %step
  br label %each
done:
  ret void
}
