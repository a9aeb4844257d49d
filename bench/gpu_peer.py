"""The PyTorch side of bench/gpu.py: the same architectures in fp16, with random weights."""

from collections.abc import Callable

import torch
import torch._inductor.config
import transformers

torch.set_grad_enabled(False)
torch._inductor.config.freezing = True
torch._inductor.config.compile_threads = 3


def _ready(module: torch.nn.Module) -> torch.nn.Module:
    return module.cuda().half().eval()


def _text(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    ids = torch.randint(0, 30000, (batch, length), device="cuda")
    return ids, torch.ones_like(ids)


def _images(batch: int, height: int, width: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(batch, 3, height, width, device="cuda").half().contiguous(memory_format=torch.channels_last),)


def _token(batch: int, length: int, past: int) -> tuple[torch.Tensor, ...]:
    mask = torch.ones(batch, 1, length, past + length, dtype=torch.bool, device="cuda")
    cache = [torch.randn(batch, 3, past, 64, device="cuda").half() for _ in range(60)]
    return _text(batch, length)[0], torch.full((batch, length), past, device="cuda"), mask, *cache


def network(name: str) -> tuple[Callable, Callable]:
    """A model as a function, and a function that makes its inputs at a size."""
    family = name.split("_")[0]
    if family in ("bert", "minilm"):
        small = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536} if family == "minilm" else {}
        bert = _ready(transformers.BertModel(transformers.BertConfig(**small), add_pooling_layer=False))
        return (
            lambda ids, mask: bert(input_ids=ids, attention_mask=mask[:, None, None, :].bool()).last_hidden_state,
            _text,
        )
    if family == "resnet50":
        import torchvision

        return _ready(torchvision.models.resnet50()).to(memory_format=torch.channels_last), _images
    if family == "vit":
        vit = _ready(transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False))
        return lambda x: vit(x).last_hidden_state, _images
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    llama = _ready(transformers.LlamaForCausalLM(config))

    def step(ids, positions, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(30):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        return llama(input_ids=ids, position_ids=positions, attention_mask=mask, past_key_values=cache).logits

    return step, _token


def replayed(call: Callable[[], object]) -> Callable[[], None]:
    """The call, captured as a CUDA graph."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
