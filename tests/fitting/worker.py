"""One of a fit's two processes: `python -m tests.fitting.worker PORT RANK FOLDER MODEL`."""

import os
import signal
import sys

import jax

from numpyro_ibp.results import archive

if __name__ == "__main__":
    port, rank, folder, model = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, heartbeat_timeout_seconds=30
    )
    from tests.fits import CASES, quiet

    write = archive.write

    def write_or_die(path, kind, content):
        if rank == "1" and os.environ.get("DIE") and content["number"] == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, kind, content)

    archive.write = write_or_die
    X = CASES[model](0).X
    options = {"num_warmup": 100, "num_samples": 100, "num_chains": 2, "checkpoint_seconds": 0}
    own = X[:37] if rank == "0" else X[37:]
    quiet(own, model, devices="all", checkpoint=f"{folder}/run", **options).save(f"{folder}/{rank}")
