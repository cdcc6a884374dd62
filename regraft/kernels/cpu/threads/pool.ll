; A thread pool behind the interface of TVMBackendParallelLaunch. It is LLVM IR so that it needs no
; C compiler.
;
; There is no queue and no global lock. A launch reserves as many idle workers as it wants, posts
; one task to each, and runs the first task itself. It then takes back every task that no worker
; has begun, so a worker that is asleep or descheduled holds nothing up.
;
; A worker records the process that reserved it and the process that its thread runs in. After a
; fork neither is the present one, so the child finds the worker free, and starts a new thread.

%Group = type {     ; TVMParallelGroupEnv
  ptr,              ; 0 counters, a cache line for each task, for TVM's barrier
  i32               ; 1 size
}
%Job = type {
  %Group,           ; 0 group
  ptr,              ; 1 body, an `int (int task, Group*, void* closure)`
  ptr               ; 2 closure
}
; The worker spins on its first cache line, so what only callers use lies in another.
%Worker = type {
  i32,              ; 0 state: 0 idle, 1 posted, 2 running
  i32,              ; 1 task
  ptr,              ; 2 job
  ptr,              ; 3 error, or null
  i32,              ; 4 is_asleep
  [12 x i64],
  i32,              ; 6 owner: the process that has reserved it, or 0
  i32,              ; 7 home: the process that its thread runs in, or 0
  ptr,              ; 8 thread
  [14 x i64],
  [8 x i64],        ; 10 mutex
  [8 x i64]         ; 11 condition
}

@workers = internal global [1024 x %Worker] zeroinitializer, align 128
; The most workers that one launch has wanted. Callers share that many.
@worker_count = internal global i32 0
@is_closed = internal global i32 0
; The key of each calling thread's number of tasks, and the function that gives its first value.
@count_key = internal global i64 0
@default_count = internal global ptr null


; The pool's life

define hidden void @regraft_pool_open(ptr %default_count, i32 %worker_count) {
  store ptr %default_count, ptr @default_count
  call i32 @allow_workers(i32 %worker_count)
  call i32 @pthread_key_create(ptr @count_key, ptr null)
  ret void
}

; Ends the threads, so that their code can be unloaded.
define hidden void @regraft_pool_close() {
entry:
  store atomic i32 1, ptr @is_closed seq_cst, align 4
  %key = load i64, ptr @count_key
  call i32 @pthread_key_delete(i64 %key)
  %process = call i32 @getpid()
  %count = load atomic i32, ptr @worker_count monotonic, align 4
  br label %each
each:
  %at = phi i32 [0, %entry], [%following, %next]
  %has_more = icmp slt i32 %at, %count
  br i1 %has_more, label %look, label %done
look:
  %worker = getelementptr %Worker, ptr @workers, i32 %at
  %home.at = getelementptr %Worker, ptr %worker, i32 0, i32 7
  %home = load i32, ptr %home.at
  %has_thread = icmp eq i32 %home, %process
  br i1 %has_thread, label %join, label %next
join:
  call void @wake(ptr %worker)
  %thread.at = getelementptr %Worker, ptr %worker, i32 0, i32 8
  %thread = load ptr, ptr %thread.at
  call i32 @pthread_join(ptr %thread, ptr null)
  br label %next
next:
  %following = add i32 %at, 1
  br label %each
done:
  ret void
}

; Returns how many workers there may be: at least `wanted`, if the table has room.
define internal i32 @allow_workers(i32 %wanted) {
  %bounded = call i32 @llvm.smin.i32(i32 %wanted, i32 1024)
  %before = atomicrmw max ptr @worker_count, i32 %bounded monotonic
  %count = call i32 @llvm.smax.i32(i32 %before, i32 %bounded)
  ret i32 %count
}


; The number of tasks into which this thread divides a loop

define hidden i32 @regraft_thread_count() {
  %key = load i64, ptr @count_key
  %stored = call ptr @pthread_getspecific(i64 %key)
  %count = ptrtoint ptr %stored to i32
  %is_set = icmp ne i32 %count, 0
  br i1 %is_set, label %known, label %first
known:
  ret i32 %count
first:
  %function = load ptr, ptr @default_count
  %default = call i32 %function()
  call void @set_thread_count(i32 %default)
  ret i32 %default
}

define internal void @set_thread_count(i32 %count) {
  %key = load i64, ptr @count_key
  %stored = inttoptr i32 %count to ptr
  call i32 @pthread_setspecific(i64 %key, ptr %stored)
  ret void
}


; A caller's side

; TVM's generated code asks for no number of tasks, and divides its loop by the group's size.
define hidden i32 @regraft_launch(ptr %body, ptr %closure, i32 %unused) {
entry:
  %job = alloca %Job
  %count = call i32 @regraft_thread_count()
  %team = alloca ptr, i32 %count
  %wanted = sub i32 %count, 1
  %helpers = call i32 @reserve_team(ptr %team, i32 %wanted)
  %size = add i32 %helpers, 1
  %counter_bytes = mul i32 %size, 64
  %counters = alloca i8, i32 %counter_bytes, align 16
  call void @llvm.memset.p0.i32(ptr %counters, i8 0, i32 %counter_bytes, i1 false)
  %job.1 = insertvalue %Job poison, ptr %counters, 0, 0
  %job.2 = insertvalue %Job %job.1, i32 %size, 0, 1
  %job.3 = insertvalue %Job %job.2, ptr %body, 1
  %job.4 = insertvalue %Job %job.3, ptr %closure, 2
  store %Job %job.4, ptr %job
  call void @for_each(ptr @post, ptr %team, i32 %helpers, ptr %job)
  %error.at = alloca ptr
  call void @run(ptr %job, i32 0, ptr %error.at)
  call void @for_each(ptr @take_back, ptr %team, i32 %helpers, ptr null)
  call void @for_each(ptr @release, ptr %team, i32 %helpers, ptr %error.at)
  %status = call i32 @raise_if_any(ptr %error.at)
  ret i32 %status
}

define internal i32 @raise_if_any(ptr %error.at) {
  %error = load ptr, ptr %error.at
  %has_failed = icmp ne ptr %error, null
  br i1 %has_failed, label %raise, label %done
raise:
  call void @TVMFFIErrorSetRaised(ptr %error)
  call i32 @TVMFFIObjectDecRef(ptr %error)
  ret i32 -1
done:
  ret i32 0
}

; Lists up to `wanted` workers in `team`, and returns their number.
define internal i32 @reserve_team(ptr %team, i32 %wanted) {
entry:
  %process = call i32 @getpid()
  %count = call i32 @allow_workers(i32 %wanted)
  br label %each
each:
  %at = phi i32 [0, %entry], [%following, %try]
  %found = phi i32 [0, %entry], [%more, %try]
  %has_more = icmp slt i32 %at, %count
  %wants_more = icmp slt i32 %found, %wanted
  %goes_on = and i1 %has_more, %wants_more
  br i1 %goes_on, label %try, label %done
try:
  %worker = getelementptr %Worker, ptr @workers, i32 %at
  %place = getelementptr ptr, ptr %team, i32 %found
  store ptr %worker, ptr %place
  %is_ours = call i1 @reserve(ptr %worker, i32 %process)
  %gain = zext i1 %is_ours to i32
  %more = add i32 %found, %gain
  %following = add i32 %at, 1
  br label %each
done:
  ret i32 %found
}

define internal i1 @reserve(ptr %worker, i32 %process) {
  %owner.at = getelementptr %Worker, ptr %worker, i32 0, i32 6
  %owner = atomicrmw xchg ptr %owner.at, i32 %process acquire
  %is_taken = icmp eq i32 %owner, %process
  br i1 %is_taken, label %no, label %reserved
reserved:
  %home.at = getelementptr %Worker, ptr %worker, i32 0, i32 7
  %home = load i32, ptr %home.at
  %has_thread = icmp eq i32 %home, %process
  br i1 %has_thread, label %yes, label %start
start:
  %has_started = call i1 @start_thread(ptr %worker)
  br i1 %has_started, label %started, label %give_up
started:
  store i32 %process, ptr %home.at
  br label %yes
give_up:
  store atomic i32 0, ptr %owner.at release, align 4
  br label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Resets whatever a fork has left in the worker.
define internal i1 @start_thread(ptr %worker) {
  call void @llvm.memset.p0.i32(ptr %worker, i8 0, i32 64, i1 false)
  %mutex = getelementptr %Worker, ptr %worker, i32 0, i32 10
  %condition = getelementptr %Worker, ptr %worker, i32 0, i32 11
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %thread.at = getelementptr %Worker, ptr %worker, i32 0, i32 8
  %status = call i32 @pthread_create(ptr %thread.at, ptr null, ptr @work, ptr %worker)
  %has_started = icmp eq i32 %status, 0
  ret i1 %has_started
}

; Calls `step(worker, task, argument)`. The team's tasks are numbered from 1.
define internal void @for_each(ptr %step, ptr %team, i32 %count, ptr %argument) {
entry:
  br label %each
each:
  %at = phi i32 [0, %entry], [%task, %call]
  %has_more = icmp slt i32 %at, %count
  br i1 %has_more, label %call, label %done
call:
  %place = getelementptr ptr, ptr %team, i32 %at
  %worker = load ptr, ptr %place
  %task = add i32 %at, 1
  call void %step(ptr %worker, i32 %task, ptr %argument)
  br label %each
done:
  ret void
}

define internal void @post(ptr %worker, i32 %task, ptr %job) {
  %task.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  store i32 %task, ptr %task.at
  store ptr %job, ptr %job.at
  store atomic i32 1, ptr %worker seq_cst, align 4
  call void @wake(ptr %worker)
  ret void
}

; Here and in `sleep_once`, each side stores its flag before it reads the other's, so one notices.
define internal void @wake(ptr %worker) {
  %is_asleep.at = getelementptr %Worker, ptr %worker, i32 0, i32 4
  %flag = atomicrmw xchg ptr %is_asleep.at, i32 0 seq_cst
  %is_asleep = icmp ne i32 %flag, 0
  br i1 %is_asleep, label %signal, label %done
signal:
  %mutex = getelementptr %Worker, ptr %worker, i32 0, i32 10
  %condition = getelementptr %Worker, ptr %worker, i32 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

define internal void @take_back(ptr %worker, i32 %task, ptr %unused) {
  call void @run_if_posted(ptr %worker)
  ret void
}

; Waits for the worker's task. Of several errors, that of the lowest task is kept.
define internal void @release(ptr %worker, i32 %task, ptr %first_error.at) {
entry:
  br label %look
look:
  %state = load atomic i32, ptr %worker acquire, align 4
  %is_idle = icmp eq i32 %state, 0
  br i1 %is_idle, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %look
done:
  %error.at = getelementptr %Worker, ptr %worker, i32 0, i32 3
  %error = load ptr, ptr %error.at
  call void @keep_first(ptr %first_error.at, ptr %error)
  %owner.at = getelementptr %Worker, ptr %worker, i32 0, i32 6
  store atomic i32 0, ptr %owner.at release, align 4
  ret void
}

define internal void @keep_first(ptr %first_error.at, ptr %error) {
  %earlier = load ptr, ptr %first_error.at
  %is_first = icmp eq ptr %earlier, null
  %kept = select i1 %is_first, ptr %error, ptr %earlier
  %dropped = select i1 %is_first, ptr null, ptr %error
  store ptr %kept, ptr %first_error.at
  call i32 @TVMFFIObjectDecRef(ptr %dropped)
  ret void
}


; Running a task, on either side

define internal void @run_if_posted(ptr %worker) {
  %claim = cmpxchg ptr %worker, i32 1, i32 2 acquire monotonic
  %is_ours = extractvalue { i32, i1 } %claim, 1
  br i1 %is_ours, label %run, label %done
run:
  %task.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %error.at = getelementptr %Worker, ptr %worker, i32 0, i32 3
  %task = load i32, ptr %task.at
  %job = load ptr, ptr %job.at
  call void @run(ptr %job, i32 %task, ptr %error.at)
  store atomic i32 0, ptr %worker release, align 4
  br label %done
done:
  ret void
}

define internal void @run(ptr %job, i32 %task, ptr %error.at) {
  %fields = load %Job, ptr %job
  %body = extractvalue %Job %fields, 1
  %closure = extractvalue %Job %fields, 2
  %status = call i32 %body(i32 %task, ptr %job, ptr %closure)
  store ptr null, ptr %error.at
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %fetch, label %done
fetch:
  call void @TVMFFIErrorMoveFromRaised(ptr %error.at)
  br label %done
done:
  ret void
}


; A worker's side

define internal ptr @work(ptr %worker) {
entry:
  br label %again
again:
  %is_posted = call i1 @spin(ptr %worker)
  br i1 %is_posted, label %run, label %sleep
run:
  call void @run_if_posted(ptr %worker)
  br label %again
sleep:
  %is_closed = call i1 @sleep_once(ptr %worker)
  br i1 %is_closed, label %done, label %again
done:
  ret ptr null
}

; Waits for a task for about a millisecond, which spans the gaps between a model's kernels.
define internal i1 @spin(ptr %worker) {
entry:
  br label %look
look:
  %left = phi i32 [4000, %entry], [%fewer, %wait]
  %state = load atomic i32, ptr %worker monotonic, align 4
  %is_posted = icmp eq i32 %state, 1
  %is_late = icmp eq i32 %left, 0
  %stops = or i1 %is_posted, %is_late
  br i1 %stops, label %done, label %wait
wait:
  call i32 @sched_yield()
  %fewer = sub i32 %left, 1
  br label %look
done:
  ret i1 %is_posted
}

; Any wake-up ends it. If the task has been taken back by then, another is likely to follow.
define internal i1 @sleep_once(ptr %worker) {
  %is_asleep.at = getelementptr %Worker, ptr %worker, i32 0, i32 4
  %mutex = getelementptr %Worker, ptr %worker, i32 0, i32 10
  %condition = getelementptr %Worker, ptr %worker, i32 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 1, ptr %is_asleep.at seq_cst, align 4
  %state = load atomic i32, ptr %worker seq_cst, align 4
  %flag = load atomic i32, ptr @is_closed seq_cst, align 4
  %is_posted = icmp eq i32 %state, 1
  %is_closed = icmp ne i32 %flag, 0
  %stays_awake = or i1 %is_posted, %is_closed
  br i1 %stays_awake, label %done, label %wait
wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %done
done:
  store atomic i32 0, ptr %is_asleep.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret i1 %is_closed
}

declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_key_delete(i64)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare void @TVMFFIErrorMoveFromRaised(ptr)
declare void @TVMFFIErrorSetRaised(ptr)
declare i32 @TVMFFIObjectDecRef(ptr)
