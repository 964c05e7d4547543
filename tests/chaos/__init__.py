"""Faults under load on a real cluster, which `ci/chaos` runs. `bench/failover` shares the parts."""
