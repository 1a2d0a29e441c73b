"""Makes sure that a process may open as many files as the job needs. TensorPipe aborts where it may not."""

import resource

from quorumsgd.errors import InputError

FOR_ITSELF, FOR_A_PEER, FOR_A_LOADER = 48, 4, 12
FOR_STRANGERS = 160  # connections that a gRPC port takes before it knows whose they are


def allow_open_files(transport: str, peers: int, loaders: int = 0) -> None:
    """For a process that talks RPC to so many peers, and starts so many loaders."""
    needed = FOR_ITSELF + FOR_A_PEER * peers + FOR_A_LOADER * loaders
    if transport == "grpc":
        needed += FOR_STRANGERS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"this job needs {needed} open files in one process, and the limit is {hard}.\n"
            f"Raise it with `ulimit -n {needed}`, which may need root, or lower workers."
        )
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
