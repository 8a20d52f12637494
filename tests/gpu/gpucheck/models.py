"""Slices, strided tensors, training state and transformers models on a GPU. `device` is "cpu" only
in the tests of these cases."""

from typing import Any

from .context import Context
from .tensors import assert_same, bytes_of, fill_late, need, noise_file


def strided(context: Context, device: str = "cuda") -> None:
    """On the default stream and on another."""
    torch, gpunvme, reference = need("torch"), need("gpunvme"), need("safetensors.torch")
    backend, path = torch.get_device_module(device), context.folder / "model.safetensors"
    stored = {"large": torch.randn(1500, 4001), "narrow": torch.randn(5000, 16)}
    reference.save_file(stored, path)
    noise, data = noise_file(context, 24_000)
    slices = {"large": (..., slice(1000, 3000)), "narrow": (..., slice(4, 8))}
    for stream in (backend.current_stream(), backend.Stream()):
        with backend.stream(stream):
            for dtype in (torch.float32, torch.bfloat16):
                want = {name: tensor[slices[name]].to(dtype) for name, tensor in stored.items()}
                got = gpunvme.load_safetensors(path, device, slices=slices, dtype=dtype)
                assert_same(got, want, device)
                out = {name: tensor.T.contiguous().T for name, tensor in got.items()}
                fill_late(out["large"], 1)
                fill_late(out["narrow"], 1)
                gpunvme.load_safetensors(path, slices=slices, dtype=dtype, out=out)
                assert_same(out, want, device)
                gpunvme.save_safetensors(out, context.folder / "copy")
                assert_same(reference.load_file(context.folder / "copy"), want, "cpu")
            pages = torch.zeros(30, 2, 100, device=device)
            with gpunvme.open(noise) as file:
                fill_late(pages, 0)
                assert file.readinto(pages[:, 1], offset=4) == 12_000
            assert bytes_of(pages[:, 1]) == data[4:12_004] and not pages[:, 0].any()


def training_state(context: Context, device: str = "cuda") -> None:
    torch, dcp = need("torch"), need("torch.distributed.checkpoint")
    need("gpunvme")
    storage, path = need("gpunvme.torch.checkpoint"), context.folder / "checkpoint"

    def trained_state(seed: int) -> dict[str, Any]:
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.Linear(1024, 1100))
        model.to(device, memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        moments = {str(i): each["exp_avg"] for i, each in enumerate(optimizer.state.values())}
        return {**model.state_dict(), **moments}

    def save_in_the_background(state: dict[str, Any], **options: Any) -> None:
        dcp.async_save(state, **options).result()

    for seed, save in enumerate([dcp.save, save_in_the_background]):
        want, got = trained_state(seed), trained_state(9)
        save(want, storage_writer=storage.StorageWriter(path))
        dcp.load(got, storage_reader=storage.StorageReader(path))
        assert_same(got, want, device)


def pretrained(context: Context, device: str = "cuda") -> None:
    gpunvme, transformers = need("gpunvme"), need("transformers")
    if device == "cuda":
        need("accelerate")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=4)
    model, folder = transformers.GPT2LMHeadModel(config), context.folder / "model"
    model.save_pretrained(folder, max_shard_size="100KB")
    got = gpunvme.from_pretrained(transformers.AutoModelForCausalLM, folder, device)
    assert_same(got.state_dict(), model.state_dict(), device)
