import unittest
from dataclasses import replace

from soak.check import MIB, Sample, faults

# It grows while it warms up, and has a spike now and then.
FLAT = [
    Sample(
        resident_bytes=min(20 + step, 60) * MIB + (30 * MIB if step % 7 == 0 else 0),
        descriptors=min(40 + 3 * step, 150) + step % 5,
        disk_bytes=30 * MIB,
        written_bytes=step * 10 * MIB,
    )
    for step in range(180)
]


class Check(unittest.TestCase):
    def assert_fault(self, samples: list[Sample], words: str) -> None:
        (fault,) = faults(samples)
        self.assertIn(words, fault)

    def test_a_warm_up_and_spikes_pass(self) -> None:
        self.assertEqual(faults(FLAT), [])

    def test_a_slow_leak_of_memory_fails(self) -> None:
        leak = [
            replace(it, resident_bytes=it.resident_bytes + step * 50_000)
            for step, it in enumerate(FLAT)
        ]
        self.assert_fault(leak, "memory grew")

    def test_a_slow_leak_of_descriptors_fails(self) -> None:
        leak = [replace(it, descriptors=it.descriptors + step // 6) for step, it in enumerate(FLAT)]
        self.assert_fault(leak, "descriptors grew")

    def test_a_run_that_proves_nothing_fails(self) -> None:
        self.assert_fault(FLAT[:5], "too few")
        self.assert_fault([replace(it, written_bytes=MIB) for it in FLAT], "load stopped")
        self.assert_fault([replace(it, disk_bytes=it.written_bytes) for it in FLAT], "retention")
