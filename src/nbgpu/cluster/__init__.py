"""Checks and profiles the nodes of a Dask or Ray cluster, through the engine's own calls."""

from __future__ import annotations

import sys

from nbgpu.cluster.engine import Engine
from nbgpu.model.errors import NbgpuError


def connect(cluster: object) -> Engine:
    """An engine is imported only by a user who has imported it already."""
    if isinstance(cluster, str) and cluster == "ray":
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            raise NbgpuError("Ray is not connected. Call ray.init() first.")
        from nbgpu.cluster.ray import RayEngine

        return RayEngine()
    if "distributed" in sys.modules and isinstance(cluster, sys.modules["distributed"].Client):
        from nbgpu.cluster.dask import DaskEngine

        return DaskEngine(cluster)
    given = repr(cluster) if isinstance(cluster, str) else f"a {type(cluster).__name__}"
    raise NbgpuError(f"The cluster must be a distributed.Client or 'ray', not {given}.")
