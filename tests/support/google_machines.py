"""Google's machine types, transcribed from its documentation independently of crossbeam's table."""

from typing import NamedTuple


class Machine(NamedTuple):
    name: str
    cpu_count: int
    ram_gib: int
    vertex_type_or_topology: str  # Vertex's accelerator type for a GPU, or a TPU's topology.
    gke_label: str

    @property
    def is_tpu(self):
        return self.gke_label.startswith("tpu")


# By the value of `--accelerator`.
MACHINES = {
    "t4:1": Machine("n1-standard-8", 8, 30, "NVIDIA_TESLA_T4", "nvidia-tesla-t4"),
    "t4:2": Machine("n1-standard-16", 16, 60, "NVIDIA_TESLA_T4", "nvidia-tesla-t4"),
    "t4:4": Machine("n1-standard-32", 32, 120, "NVIDIA_TESLA_T4", "nvidia-tesla-t4"),
    "v100:1": Machine("n1-standard-8", 8, 30, "NVIDIA_TESLA_V100", "nvidia-tesla-v100"),
    "v100:2": Machine("n1-standard-16", 16, 60, "NVIDIA_TESLA_V100", "nvidia-tesla-v100"),
    "v100:4": Machine("n1-standard-32", 32, 120, "NVIDIA_TESLA_V100", "nvidia-tesla-v100"),
    "v100:8": Machine("n1-standard-64", 64, 240, "NVIDIA_TESLA_V100", "nvidia-tesla-v100"),
    "l4:1": Machine("g2-standard-12", 12, 48, "NVIDIA_L4", "nvidia-l4"),
    "l4:2": Machine("g2-standard-24", 24, 96, "NVIDIA_L4", "nvidia-l4"),
    "l4:4": Machine("g2-standard-48", 48, 192, "NVIDIA_L4", "nvidia-l4"),
    "l4:8": Machine("g2-standard-96", 96, 384, "NVIDIA_L4", "nvidia-l4"),
    "a100:1": Machine("a2-highgpu-1g", 12, 85, "NVIDIA_TESLA_A100", "nvidia-tesla-a100"),
    "a100:2": Machine("a2-highgpu-2g", 24, 170, "NVIDIA_TESLA_A100", "nvidia-tesla-a100"),
    "a100:4": Machine("a2-highgpu-4g", 48, 340, "NVIDIA_TESLA_A100", "nvidia-tesla-a100"),
    "a100:8": Machine("a2-highgpu-8g", 96, 680, "NVIDIA_TESLA_A100", "nvidia-tesla-a100"),
    "a100_80gb:1": Machine("a2-ultragpu-1g", 12, 170, "NVIDIA_A100_80GB", "nvidia-a100-80gb"),
    "a100_80gb:2": Machine("a2-ultragpu-2g", 24, 340, "NVIDIA_A100_80GB", "nvidia-a100-80gb"),
    "a100_80gb:4": Machine("a2-ultragpu-4g", 48, 680, "NVIDIA_A100_80GB", "nvidia-a100-80gb"),
    "a100_80gb:8": Machine("a2-ultragpu-8g", 96, 1360, "NVIDIA_A100_80GB", "nvidia-a100-80gb"),
    "h100:1": Machine("a3-highgpu-1g", 26, 234, "NVIDIA_H100_80GB", "nvidia-h100-80gb"),
    "h100:2": Machine("a3-highgpu-2g", 52, 468, "NVIDIA_H100_80GB", "nvidia-h100-80gb"),
    "h100:4": Machine("a3-highgpu-4g", 104, 936, "NVIDIA_H100_80GB", "nvidia-h100-80gb"),
    "h100:8": Machine("a3-highgpu-8g", 208, 1872, "NVIDIA_H100_80GB", "nvidia-h100-80gb"),
    "h200:8": Machine("a3-ultragpu-8g", 224, 2952, "NVIDIA_H200_141GB", "nvidia-h200-141gb"),
    "b200:8": Machine("a4-highgpu-8g", 224, 3968, "NVIDIA_B200", "nvidia-b200"),
    "v5e:1": Machine("ct5lp-hightpu-1t", 24, 48, "1x1", "tpu-v5-lite-podslice"),
    "v5e:4": Machine("ct5lp-hightpu-4t", 112, 192, "2x2", "tpu-v5-lite-podslice"),
    "v5e:8": Machine("ct5lp-hightpu-8t", 224, 384, "2x4", "tpu-v5-lite-podslice"),
    "v5p:4": Machine("ct5p-hightpu-4t", 208, 448, "2x2x1", "tpu-v5p-slice"),
    "v6e:1": Machine("ct6e-standard-1t", 44, 176, "1x1", "tpu-v6e-slice"),
    "v6e:4": Machine("ct6e-standard-4t", 180, 720, "2x2", "tpu-v6e-slice"),
    "v6e:8": Machine("ct6e-standard-8t", 180, 1440, "2x4", "tpu-v6e-slice"),
}
