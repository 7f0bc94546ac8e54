"""Corrupts the files of a run or of the cache, as a failing disk would."""

import os
import random

# CROSSBEAM_DAMAGE_FLIPS=N makes the bit-flip tests exhaustive, with N flips of each file.
IS_EXHAUSTIVE = "CROSSBEAM_DAMAGE_FLIPS" in os.environ
FLIP_COUNT = int(os.environ.get("CROSSBEAM_DAMAGE_FLIPS", 1))


def flip_bit(file, index=None, bit=0):
    """Inverts one bit of the byte at `index`, which is by default the middle one."""
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if index is None else index] ^= 1 << bit
    file.write_bytes(content)


def flip_random_bit(file, seed):
    """Inverts a pseudo-random bit, and preserves the file's modification time."""
    generator = random.Random(seed)
    stat = file.stat()
    flip_bit(file, index=generator.randrange(stat.st_size), bit=generator.randrange(8))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def list_nonempty_files(directory):
    """Returns the sorted relative paths of the files that have a bit to flip."""
    files = (file for file in directory.rglob("*") if file.is_file() and file.stat().st_size)
    return sorted(str(file.relative_to(directory)) for file in files)


def find_largest_data_file(item_directory):
    """Returns the largest file of array data in one item of a checkpoint."""
    data_files = (file for file in item_directory.rglob("*") if file.parent.name == "d")
    return max(data_files, key=lambda file: file.stat().st_size)
