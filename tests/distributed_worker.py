"""One of two loopback processes that share the rows. Arguments: RANK PORT OUTPUT_DIRECTORY."""

import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

if __name__ == "__main__":
    rank = int(sys.argv[1])
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from problems import KERNEL, make_points, make_targets

    import rkhs_jax as rk

    row_sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    X = make_points(140_000, 2)
    X, y = (
        jax.make_array_from_process_local_data(row_sharding, np.split(a, 2)[rank])
        for a in (X, make_targets("squared", X))
    )
    s = rk.fit(KERNEL, X, y, lam=1.0, centers=30)
    values = process_allgather(s.predict(X), tiled=True)
    np.savez(f"{sys.argv[3]}/{rank}.npz", values=values, centers=s.function.centers)
