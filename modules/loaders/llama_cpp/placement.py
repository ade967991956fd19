"""Which parts of a GGUF model lie on which GPU, and the memory that they take there. It is a part of the plan."""

from dataclasses import dataclass

from modules.loaders.llama_cpp.footprint import CacheShape, Footprint
from modules.loaders.llama_cpp.gpus import Gpu

MIN_CACHE_TOKENS = 4096


@dataclass(frozen=True)
class GpuPlacement:
    footprint: Footprint
    cache: CacheShape
    gpus: tuple[Gpu, ...] = ()
    layers_by_gpu: tuple[int, ...] = ()  # The GPUs take the model's last layers, and the head counts as one.
    cpu_expert_layers: int = 0  # The experts of this many of the first layers stay on the CPU.
    draft_bytes: int = 0
    encoder_bytes: int = 0
    is_encoder_on_gpu: bool = False
    can_shrink: bool = True  # whether a lower --gpu-memory would move weights to the CPU

    @property
    def gpu_layers(self) -> int:
        return sum(self.layers_by_gpu)

    @property
    def layer_count(self) -> int:
        return len(self.footprint.layers) + 1

    @property
    def model_gpu_bytes(self) -> list[int]:
        """What llama.cpp allocates for this model on each GPU."""
        start, taken = self.layer_count - self.gpu_layers, []
        for count in self.layers_by_gpu:
            own, start = range(start, start + count), start + count
            taken.append(sum(map(self.layer_bytes, own)) + self.working_bytes(start == self.layer_count) if own else 0)
        return taken

    @property
    def companion_gpu_bytes(self) -> int:
        """The draft model and the image encoder count against the first GPU."""
        return self.draft_bytes + self.encoder_bytes * self.is_encoder_on_gpu

    @property
    def gpu_bytes(self) -> list[int]:
        first, *others = self.model_gpu_bytes
        return [first + self.companion_gpu_bytes, *others]

    @property
    def cpu_bytes(self) -> int:
        footprint, first_on_gpu = self.footprint, self.layer_count - self.gpu_layers
        moved = sum(
            layer.weight_bytes + layer.expert_bytes * (index >= self.cpu_expert_layers)
            for index, layer in enumerate(footprint.layers)
            if index >= first_on_gpu
        )
        moved += footprint.head_bytes * (self.gpu_layers > 0 and footprint.has_own_head)
        cache = sum(footprint.cache_bytes(layer, self.cache) for layer in footprint.layers[:first_on_gpu])
        return footprint.total_bytes - moved + cache + self.encoder_bytes * (not self.is_encoder_on_gpu)

    def layer_bytes(self, index: int) -> int:
        """Returns the GPU memory that a layer takes, including its share of the cache."""
        if index == len(self.footprint.layers):
            return self.footprint.head_bytes
        layer = self.footprint.layers[index]
        experts = layer.expert_bytes if index >= self.cpu_expert_layers else 0
        return layer.weight_bytes + experts + self.footprint.cache_bytes(layer, self.cache)

    def working_bytes(self, has_head: bool) -> int:
        """To read a prompt, llama.cpp copies the CPU's weights to the GPU one by one."""
        on_cpu = self.footprint.layers[: max(self.cpu_expert_layers, self.layer_count - self.gpu_layers)]
        borrowed = max((layer.borrowed_bytes for layer in on_cpu), default=0)
        return self.footprint.working_bytes(self.cache, has_head, borrowed)

    @property
    def summary(self) -> str:
        """Describes the placement, as in "all 49 layers on the GPU"."""
        if not self.gpu_layers:
            return "no layer on the GPU"
        layers = "all" if self.gpu_layers == self.layer_count else f"{self.gpu_layers} of"
        has_experts = [bool(layer.expert_bytes) for layer in self.footprint.layers]
        experts = sum(has_experts[: self.cpu_expert_layers])
        which = "all experts" if experts == sum(has_experts) else f"the experts of {experts} layer{'s' * (experts > 1)}"
        place = " and ".join(gpu.name for gpu, count in zip(self.gpus, self.layers_by_gpu, strict=True) if count)
        aside = f", with {which} on the CPU" if experts else ""
        return f"{layers} {self.layer_count} layers on {place}{aside}"
