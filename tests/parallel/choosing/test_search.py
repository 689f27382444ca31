"""What is chosen, where an expert would not have to think."""

import dataclasses
import re
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardmesh.collectives import Network
from shardmesh.parallel import PlanError, device_profile
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.choosing import report
from shardmesh.parallel.choosing.layout import Layout, Shape
from shardmesh.parallel.choosing.search import Search
from shardmesh.parallel.training.surveying import survey_of
from tests.parallel.choosing.support import search_of, task_of

GIB = 2**30


def chosen(ranks, *job, **options):
    search = search_of(*job, **options)
    best, *others = search.options(ranks)
    assert search.fits(best) and best.layout.shape.ranks == ranks
    assert all(best.cost.step <= 1.02 * each.cost.step for each in others if search.fits(each))
    return best.layout


def on_links(**speeds):
    return dataclasses.replace(device_profile("H100"), network=Network(**speeds))


def test_a_job_that_fits_one_node_takes_dp_and_nothing_else():
    assert str(chosen(8, "llama", 16, 4096)) == "dp=8"


def test_little_crosses_slow_links():
    search = search_of("llama", 64, 4096, profile=on_links(between_nodes=5e9))
    best, *others = search.options(32)
    assert best.cost.step < next(each.cost.step for each in others if each.layout.shape.dp == 32) / 3


def test_ranks_share_a_row_if_there_are_too_few():
    assert chosen(8, "llama", 1, 65536, compile=True).shape.shares == 1


def test_less_memory_takes_microbatches_and_then_recomputation():
    roomy, tight = (chosen(1, "llama", 32, 4096, memory_limit=gib * GIB) for gib in (300, 40))
    uncut = chosen(1, "llama", 32, 4096, memory_limit=70 * GIB, microbatches=1)
    assert (roomy.microbatches, roomy.recompute) == (1, "none")
    assert tight.microbatches > 1 and tight.recompute == "none"
    assert uncut.microbatches == 1 and uncut.recompute != "none"


def test_large_experts_are_split_and_not_gathered():
    assert chosen(8, "mixtral", 8, 4096).shape.ep == 8


@pytest.mark.parametrize("ranks", [1, 3, 7, 12, 20])
def test_every_option_is_one_that_parallelize_takes(ranks):
    options = search_of("mixtral", 5, 4096).options(ranks)
    assert len({each.layout.shape for each in options}) == len(options) > 0
    for layout, cost in options:
        shape = layout.shape
        assert shape.ranks == ranks and (shape.dp * shape.cp * shape.tp) % shape.ep == 0
        assert shape.pp == 1 or (sum(layout.stages) == 4 and len(layout.stages) % shape.pp == 0)
        assert 0 <= cost.exposed < cost.step and 0 <= cost.idle < 1 and 0 < cost.utilization < 1


def test_what_the_user_gives_is_kept():
    options = search_of("mixtral", 16, 4096, ep=2, schedule="interleaved", recompute="full", microbatches=2).options(8)
    kept = {(x.layout.shape.ep, x.layout.schedule, x.layout.recompute, x.layout.microbatches) for x in options}
    assert kept == {(2, "interleaved", "full", 2), (2, None, "full", 2)}


def test_ranks_with_their_own_batches_share_none():
    options = search_of("llama", 1, 4096, local_batches=True).options(16)
    assert {each.layout.shape.shares for each in options} == {16}


def test_if_nothing_fits_it_says_how_many_gpus_would_do():
    search = search_of("llama", 64, 4096, memory_limit=8 * GIB)
    text = report.refused(search, 1, search.options(1))
    enough = int(re.search(r"no layout fits in 8.00 GiB .* (\d+) GPUs would do, with ", text)[1])
    assert search.fits(search.options(enough)[0]) and not search.fits(search.options(enough // 2)[0])


def test_batch_norm_is_given_the_whole_batch_while_anything_fits():
    def best(norm, gib):
        model = nn.Sequential(*(nn.Sequential(nn.Conv1d(64, 64, 3, padding=1), norm(), nn.ReLU()) for _ in range(8)))
        task = task_of(256, memory_limit=int(gib * GIB))
        return Search(survey_of(model, Example((torch.ones(2, 64, 1 << 14),), {}), task)[0], task).options(1)[0].layout

    assert best(lambda: nn.GroupNorm(4, 64), 7).microbatches > 1
    assert best(lambda: nn.BatchNorm1d(64), 7).microbatches == 1 < best(lambda: nn.BatchNorm1d(64), 1).microbatches


def search_for(model, *args, rows=8, **options):
    task = task_of(rows, **options)
    return Search(survey_of(model, Example(args, {}), task)[0], task)


class Tabled(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.words, self.table = nn.Embedding(8, 64), table

    def forward(self, ids):
        return (self.words(ids) + self.table(ids.shape[1])[:, :64]).sum()


def waves(length):
    table = torch.empty(length, 64)
    table[:, ::2], table[:, 1::2] = torch.arange(length)[:, None].sin(), 1
    return table


def test_a_table_that_the_model_caches_has_its_values():
    search_for(Tabled(table := cache(waves)), torch.zeros(2, 4096, dtype=torch.long))
    assert table.cache_info().currsize == 2 and table(4096).equal(waves(4096))


def test_one_that_is_too_large_to_compute_is_an_error():
    with pytest.raises(PlanError, match=r"keeps a tensor of shape \(16384, 16384\) outside itself"):
        search_for(Tabled(cache(lambda length: torch.ones(length, length))), torch.zeros(2, 1 << 14, dtype=torch.long))


class Head(nn.Module):
    def __init__(self, has_entropy):
        super().__init__()
        self.words, self.head, self.has_entropy = nn.Embedding(1 << 16, 64), nn.Linear(64, 1 << 16), has_entropy

    def forward(self, ids):
        logits = self.head(self.words(ids)).flatten(0, 1)
        loss = F.cross_entropy(logits, ids.flatten())
        return loss - (logits.softmax(-1) * logits.log_softmax(-1)).sum() if self.has_entropy else loss


def test_logits_count_in_full_if_the_loss_needs_them_so():
    ids, layout = torch.zeros(2, 4096, dtype=torch.long), Layout(Shape(1, 1, 1, 1, 1))
    lazy, whole = (search_for(Head(x), ids).model.cost(layout).peak for x in (False, True))
    assert lazy < 8 * 4096 * (1 << 16) * 2 < whole / 3


def test_blocks_that_write_to_their_input_are_not_recomputed():
    def kinds(inplace):
        blocks = (nn.Sequential(nn.ReLU(inplace), nn.Linear(8, 8)) for _ in range(3))
        search = search_for(nn.Sequential(nn.Linear(8, 8), *blocks), torch.ones(2, 8))
        return {each.layout.recompute for each in search.on(Shape(1, 1, 1, 1, 1))}

    assert kinds(True) == {"none"} < kinds(False)


def test_positions_are_found_without_token_ids():
    layers = (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2))
    search = search_for(nn.Sequential(*layers), torch.ones(2, 1024, 64), rows=1)
    assert search.survey.length == 1024 and any(each.layout.shape.cp == 4 for each in search.options(4))


def test_a_summed_loss_is_refused_rather_than_cut():
    search = search_for(Tabled(waves), torch.zeros(2, 512, dtype=torch.long), rows=1024, memory_limit=1 << 20)
    assert {each.layout.microbatches for each in search.on(Shape(1, 1, 1, 1, 1))} == {1}
    assert "give microbatches= if they do not" in report.refused(search, 1, search.options(1))
