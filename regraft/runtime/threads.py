from regraft.kernels.cpu.threads import pool, thread_count

__all__ = ["pool", "thread_count"]
