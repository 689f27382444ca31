"""Hugging Face folders in and out, against transformers itself."""

import errno
import json
import logging
import os

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import snapshot_download
from torch import nn
from torch.testing import assert_close

from shardmesh.checkpoint import Checkpointer, CheckpointError, export_pretrained, load_pretrained
from shardmesh.checkpoint.io import storage
from shardmesh.dtensor import Shard, distribute_tensor
from shardmesh.parallel import auto_plan, fully_shard, parallelize_module
from tests.checkpoint.common import assert_same, contents, mlp, whole
from tests.harness import on_mesh, seeded

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 51, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "LlamaForCausalLM": TEXT | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "MixtralForCausalLM": TEXT | {"num_key_value_heads": 2, "num_local_experts": 11},
    "Gemma3ForCausalLM": TEXT | {"num_key_value_heads": 2, "head_dim": 4},
    "GPTNeoXForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 51, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1},
    "MarianMTModel": TEXT
    | {"decoder_start_token_id": 1, "decoder_attention_heads": 4, "decoder_layers": 1, "max_position_embeddings": 16},
    "ViTForImageClassification": SMALL | {"image_size": 8, "patch_size": 4},
}


def build(family, device=None, seed=0):
    torch.manual_seed(seed)
    kind = getattr(transformers, family)
    with torch.device(device or torch.get_default_device()):
        return kind(kind.config_class(**FAMILIES.get(family, TEXT))).eval()


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 15).view(2, 6)
    if model.main_input_name == "pixel_values":
        return model(seeded(2, 3, 8, 8)).logits
    return whole(model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})).logits)


def everything(model):
    return {name: whole(t.detach()) for name, t in (*model.named_parameters(), *model.named_buffers())}


def opened(kind, folder, **options):
    with torch.device("cpu"):
        model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model.to(torch.get_default_device())


@pytest.mark.parametrize("family", FAMILIES)
@on_mesh(dp=2)
def test_a_model_on_meta_loads_what_transformers_saved_and_exports_what_it_opens(mesh, tmp_path, family):
    reference = build(family)
    if mesh.get_rank() == 0:
        # transformers saves from rank 0 alone, in its files' own names: one tensor for each expert, and so on.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: False)
            reference.save_pretrained(tmp_path / "in", max_shard_size="8KB")
    mesh.group().barrier()
    model = fully_shard(build(family, "meta"), mesh=mesh)
    before = torch.get_rng_state()
    assert load_pretrained(model, tmp_path / "in") == ([], [])
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(everything(model), everything(reference))
    assert_close(logits(model), logits(reference))
    export_pretrained(model, tmp_path / "out", max_shard_size=8000)
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [family]
    assert_same(everything(opened(type(reference), tmp_path / "out")), everything(reference))


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        return snapshot_download("distilbert/distilgpt2", allow_patterns=["*config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")


@pytest.mark.long
@on_mesh(dp=2, tp=2, backends=("gloo",), timeout=600)
def test_distilgpt2_loads_from_meta_into_fsdp_over_tp_trains_and_exports(mesh, tmp_path, distilgpt2):
    tokens = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 13, 198]])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(distilgpt2))
    plan = auto_plan(model.eval(), mesh["tp"], args=(tokens.to("meta"),), kwargs={"use_cache": False})
    parallelize_module(model, mesh["tp"], plan)
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh["dp"])
    load_pretrained(model, distilgpt2)
    assert sum(p.to_local().numel() for p in model.parameters()) < 0.26 * sum(p.numel() for p in model.parameters())

    optimizer, outputs = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(2):
        optimizer.step()
        outputs.append(model(tokens, labels=tokens, use_cache=False))
        if len(outputs) == 1:
            outputs[0].loss.backward()
    before, after = (whole(output.logits.detach()) for output in outputs)
    assert whole(outputs[1].loss) < whole(outputs[0].loss)
    export_pretrained(model, tmp_path)
    if mesh.get_rank() < 2:
        folder, want = [(distilgpt2, before), (tmp_path, after)][mesh.get_rank()]
        with torch.no_grad():
            got = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
        assert_close(got, want, rtol=1e-5, atol=1e-4)
    mesh.group().barrier()
    (tmp_path / "model.safetensors").unlink(missing_ok=True)


@on_mesh(all=4, backends=("gloo",))
def test_each_rank_reads_only_its_part_of_rows_and_of_columns(mesh, tmp_path, monkeypatch):
    tensors = {"rows": seeded(64, 2048), "columns": seeded(64, 2048, seed=1)}
    if mesh.get_rank() == 0:
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    model = nn.ParameterDict(
        {name: distribute_tensor(tensors[name] * 0, mesh, [Shard(dim)]) for dim, name in enumerate(tensors)}
    )
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    load_pretrained(model, tmp_path)
    assert 0 <= sum(counts) - 2 * 64 * 2048 < 300
    assert_close({name: whole(p.detach()) for name, p in model.items()}, tensors)


def test_the_base_prefix_may_be_on_either_side_and_a_new_head_is_initialized(tmp_path):
    full = build("LlamaForCausalLM")
    full.model.save_pretrained(tmp_path / "base")
    full.save_pretrained(tmp_path / "full")
    model, base = build("LlamaForCausalLM", "meta"), build("LlamaForCausalLM", "meta").model
    load_pretrained(model, tmp_path / "base")
    load_pretrained(base, tmp_path / "full/model.safetensors")
    assert_same(everything(model), everything(full))
    assert_same(everything(base), everything(full.model))

    with torch.device("meta"):
        classifier = transformers.LlamaForSequenceClassification(full.config)
    with pytest.raises(CheckpointError, match=r"the files lack 'score\.weight'; pass strict=False"):
        load_pretrained(classifier, tmp_path / "full")
    assert classifier.score.weight.is_meta
    assert load_pretrained(classifier, tmp_path / "full", strict=False) == (["score.weight"], [])
    assert 0.01 < classifier.score.weight.std() < 0.04


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "MarianMTModel"])
def test_what_to_empty_did_to_ties_and_to_tensors_that_no_file_holds_is_undone(tmp_path, family):
    reference = build(family)
    reference.save_pretrained(tmp_path)
    model = build(family, "meta").to_empty(device="cpu")
    for tensor in everything(model).values():
        tensor.fill_(7)
    load_pretrained(torch.compile(model), tmp_path)
    assert_same(everything(model), everything(reference))


class Wrapper(nn.Module):
    def __init__(self, resettable):
        super().__init__()
        self.trunk = mlp(seed=1)
        self.register_buffer("table", torch.arange(3.0), persistent=False)
        if resettable:
            self.reset_parameters = lambda: self.table.copy_(torch.arange(3.0))


def test_any_module_loads_and_a_buffer_that_cannot_be_rebuilt_is_named(tmp_path):
    export_pretrained(mlp(), tmp_path)
    assert list(contents(tmp_path)) == ["model.safetensors"]
    with torch.device("meta"):
        good, bad, given = Wrapper(True), Wrapper(False), Wrapper(False)
    given.table = torch.arange(3.0)
    for model in (good, given):
        load_pretrained(model, tmp_path)
        assert_same(
            everything(model), everything(Wrapper(False)) | {f"trunk.{k}": v for k, v in everything(mlp()).items()}
        )
    with pytest.raises(CheckpointError, match="'table' had no values on the meta device"):
        load_pretrained(bad, tmp_path)


def edit_map(folder, change):
    path = folder / "model.safetensors.index.json"
    places = json.loads(path.read_text())["weight_map"]
    path.write_text(json.dumps({"weight_map": change(places)}))


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: first_shard(folder).unlink(), "model-00001-of-00003.safetensors is missing"),
        (lambda folder: os.truncate(first_shard(folder), 200), "00001-of-00003.safetensors is damaged"),
        (lambda folder: first_shard(folder).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda folder: edit_map(folder, lambda places: dict.fromkeys(places, "../x")), "not a file inside the folder"),
        (lambda folder: edit_map(folder, lambda places: dict.fromkeys(places, places["0.weight"])), "lacks '0.bias'"),
        (lambda folder: edit_map(folder, list), "is not JSON with a weight_map"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "which belong together"),
        (lambda folder: export_pretrained(mlp(hidden=7), folder), r"has shape \(10, 6\) here, and \(7, 6\) in model"),
        (lambda folder: export_pretrained(mlp().append(nn.Linear(3, 3)), folder), "the model has no '3.bias'"),
    ],
)
def test_a_bad_folder_is_refused_before_anything_changes(tmp_path, damage, message):
    export_pretrained(mlp(), tmp_path, max_shard_size=160)
    damage(tmp_path)
    model = mlp(seed=1)
    with pytest.raises(CheckpointError, match=message):
        load_pretrained(model, tmp_path)
    assert_same(everything(model), everything(mlp(seed=1)))


def test_a_map_that_windows_saved_is_read(tmp_path):
    export_pretrained(mlp(), tmp_path, max_shard_size=160)
    path = tmp_path / "model.safetensors.index.json"
    text = path.read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        load_pretrained(model := mlp(seed=1), tmp_path)
        assert_same(everything(model), everything(mlp()))


def test_an_export_replaces_an_earlier_one_and_may_convert(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    for seed, limit in enumerate([10**9, 4000, 8000, 10**9]):
        model = build("LlamaForCausalLM", seed=seed)
        export_pretrained(model, tmp_path, dtype=torch.bfloat16, max_shard_size=limit)
        assert_same(opened(type(model), tmp_path).state_dict(), model.bfloat16().state_dict())
    assert set(contents(tmp_path)) == {"tokenizer.json", "config.json", "generation_config.json", "model.safetensors"}


@on_mesh(dp=2)
def test_a_failed_export_is_raised_on_all_ranks_and_leaves_the_earlier_one(mesh, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    export_pretrained(fully_shard(mlp(), mesh=mesh), tmp_path)
    before, model = contents(tmp_path), fully_shard(mlp(seed=1), mesh=mesh)
    for owner, name in ((os, "fsync"), (storage.LocalFolder, "create")):
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"rank 0: cannot write .*No space"):
            patch.setattr(owner, name, lambda *_: full(None))
            export_pretrained(model, tmp_path)
        mesh.group().barrier()
        assert contents(tmp_path) == before


def test_generation_settings_go_from_folder_to_folder_but_for_those_that_the_program_set(tmp_path):
    for name, settings in (("a", {"top_k": 3, "eos_token_id": [4, 5]}), ("b", {"eos_token_id": [6, 7], "top_p": 0.5})):
        source = build("LlamaForCausalLM")
        source.generation_config.update(do_sample=True, max_new_tokens=9, **settings)
        source.save_pretrained(tmp_path / name)
    model = build("LlamaForCausalLM", "meta")
    model.generation_config.max_new_tokens = 20
    for name in "ab":
        load_pretrained(model, tmp_path / name)
        export_pretrained(model, tmp_path / "out")
        got, want = (json.loads((tmp_path / each / "generation_config.json").read_text()) for each in ("out", name))
        assert got == want | {"max_new_tokens": 20}
    (tmp_path / "a/generation_config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"generation_config\.json is not a JSON object"):
        load_pretrained(model, tmp_path / "a")


@on_mesh(dp=2)
def test_generation_settings_reach_the_export_of_a_run_that_resumed_without_the_folder(mesh, tmp_path, monkeypatch):
    reference, warned = build("LlamaForCausalLM"), []
    reference.generation_config.update(eos_token_id=[2, 7, 9], max_new_tokens=3, repetition_penalty=1.5)
    export_pretrained(reference, tmp_path / "in")
    first, second = (fully_shard(build("LlamaForCausalLM", "meta"), mesh=mesh) for _ in range(2))
    load_pretrained(first, tmp_path / "in")
    with Checkpointer(tmp_path / "run", {"model": first}) as checkpointer:
        checkpointer.save(1)
    monkeypatch.setattr(logging.getLogger("shardmesh.checkpoint"), "log", lambda level, *_: warned.append(level))
    with Checkpointer(tmp_path / "run", {"model": second.to_empty(device=mesh.device)}) as checkpointer:
        assert checkpointer.resume() == 1 and logging.WARNING not in warned
    export_pretrained(second, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "in")
    prompt = torch.arange(3, 7)[None]
    assert_same(second.generate(prompt), reference.generate(prompt))


@on_mesh(dp=2)
def test_a_lenient_load_refuses_another_model_s_folder(mesh, tmp_path):
    for shared in ([], ["lm_head.weight"]):
        if mesh.get_rank() == 0:
            tensors = {name: torch.ones(51, 16) for name in ("body.words.weight", *shared)}
            safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        mesh.group().barrier()
        for family in ("LlamaForCausalLM", "MixtralForCausalLM"):
            model = fully_shard(build(family, "meta"), mesh=mesh)
            with pytest.raises(CheckpointError, match=r"the model has no 'body\.words\.weight'$"):
                load_pretrained(model, tmp_path, strict=False)
            assert all(parameter.is_meta for parameter in model.parameters())
