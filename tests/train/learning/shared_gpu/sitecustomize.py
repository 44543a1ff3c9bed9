"""NCCL refuses two ranks on one GPU unless it takes them for two hosts. They then talk over loopback sockets."""

import os

os.register_at_fork(after_in_child=lambda: os.environ.update(NCCL_HOSTID=str(os.getpid())))
