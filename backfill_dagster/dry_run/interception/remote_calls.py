"""Block queued jobs and gRPC calls, by name."""

import os
from typing import Any

from .hooks import Hook, Patch
from .interceptor import blocking, let_through

_celery_task = blocking("job", lambda _app, name, *_, **__: f"Celery {name}")
_rq_job = blocking("job", lambda _queue, job, *_, **__: f"RQ {job.func_name}")
_grpc_stream = blocking("grpc", lambda *_, **__: "an open stream")


def _grpc_method(call: Any, /, *_: Any, **__: Any) -> str:
    return os.fsdecode(call._method)


_grpc_call = blocking("grpc", _grpc_method)

HOOKS: list[Hook] = [
    Patch("celery.app.base", "Celery", "send_task", _celery_task),
    Patch("rq.queue", "Queue", "enqueue_job schedule_job", _rq_job),
    Patch("rq.queue", "Queue", "enqueue_many", blocking("job", lambda queue, *_, **__: f"RQ {queue.name}")),
    Patch("grpc._channel", "_UnaryUnaryMultiCallable", "__call__ with_call future", _grpc_call),
    Patch("grpc._channel", "_StreamUnaryMultiCallable", "__call__ with_call future", _grpc_call),
    Patch("grpc._channel", "_UnaryStreamMultiCallable", "__call__", _grpc_call),
    Patch("grpc._channel", "_SingleThreadedUnaryStreamMultiCallable", "__call__", _grpc_call),
    Patch("grpc._channel", "_StreamStreamMultiCallable", "__call__", _grpc_call),
    Patch("grpc._common", "", "serialize", _grpc_stream),
    Patch("grpc.aio._call", "StreamUnaryCall", "write", _grpc_stream),
    Patch("grpc.aio._call", "StreamStreamCall", "write", _grpc_stream),
    Patch("grpc.aio._channel", "Channel", "__init__", let_through),  # starts a thread that channels share
    *(
        Patch("grpc.aio._channel", f"{shape}MultiCallable", "__call__", _grpc_call)
        for shape in ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
    ),
]
