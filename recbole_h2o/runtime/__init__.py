"""The process's resources: memory, threads, cgroup limits and garbage collection."""
