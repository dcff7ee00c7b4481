"""The real loop and scheduler over a runner with no model, but with a KV cache.

For each layer, a slot holds a hash of the adapter, of its token and of all before it. Every slot
that a layer would read is checked. So a page that is shared wrongly, overwritten, freed too soon
or not yet filled shows. A recurrent state holds such a hash too, in each of its slabs.
"""

import random
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import accumulate

from twinpod_engine.api.report import Capabilities, Outcome
from twinpod_engine.api.submission import Adapter, Embedding
from twinpod_engine.cache.host_tier import Batches, CopyProgress
from twinpod_engine.cache.kv_cache import KVCache
from twinpod_engine.cache.layout import CacheLayout
from twinpod_engine.cache.spec import KVSpec, StateSpec
from twinpod_engine.cache.states import NO_STATE
from twinpod_engine.engine import Engine
from twinpod_engine.scheduling.config import SchedulerConfig
from twinpod_engine.scheduling.cost import CostModel, Work
from twinpod_engine.scheduling.plan import Plan, StepResult
from twinpod_engine.scheduling.scheduler import Scheduler

DRAWN_IDS = 5  # so few that replies often agree, or stop, by chance
FEATURE_ID = 319
RATES = Work(passes=5e-3, tokens=1e-3, pairs=2e-6, keys=1e-6)


def layer(window=None, kv_heads=1):
    return KVSpec(kv_heads, 4, "float32", window)


FULL_ATTENTION = (layer(),)
STATE = StateSpec(heads=3, head_cells=8, convolution_cells=5)


def cache_entries(tokens, adapter):
    start = int.from_bytes(adapter.encode())
    return list(accumulate(tokens, lambda entry, token: hash((entry, token)), initial=start))[1:]


def digest(entries):
    return hash(tuple(entries)) % 1_000_003


def expected(submission):
    """Give the tokens, outcome and embedding of a request, with no scheduler and no cache."""
    prompt, task = list(submission.prompt), submission.task
    for span in submission.images:
        prompt[span.start : span.end] = [span.digest] * span.length
    if isinstance(task, Embedding):
        return [], Outcome.EMBEDDED, [digest(cache_entries(prompt, submission.adapter))]
    reply = list(task.generated)
    while len(reply) < task.max_tokens and task.stop_ids.isdisjoint(reply[-1:]):
        reply.append(digest(cache_entries([*prompt, *reply], submission.adapter)) % DRAWN_IDS)
    outcome = Outcome.LENGTH if task.stop_ids.isdisjoint(reply[-1:]) else Outcome.STOP
    return reply[len(task.generated) :], outcome, []


def seconds_for(plan):
    """What the simulated device takes."""
    entries = list(zip(plan.counts, plan.lengths, strict=True))
    pairs = sum(count * (length - count / 2) for count, length in entries[plan.decode_count :])
    work = Work(1, sum(plan.counts), pairs, sum(plan.lengths[: plan.decode_count]))
    return sum(rate * amount for rate, amount in zip(RATES, work, strict=True))


def observed(reply):
    return reply.tokens, reply.ending.outcome, list(reply.ending.embedding)


@dataclass
class Row:
    tokens: list[int]
    computed: int
    embeds: bool
    keys: dict  # of the image at each position that has one
    adapter: str
    slabs: dict = field(default_factory=dict)  # by group, run of tokens and set of layers


@dataclass(frozen=True)
class Step:
    plan: Plan
    result: StepResult
    runner: "SimulatedRunner"
    ends_at: float
    is_synchronous = False

    def wait(self):
        self.runner.now = max(self.runner.now, self.ends_at)
        return replace(self.result, age=self.runner.now - self.ends_at)


class SimulatedRunner:
    def __init__(self, config, layout, slab_count, host_slab_count, launch_seconds):
        self._host, self._host_slab_count = {}, host_slab_count
        self._loads, self._stores, self._done = deque(), deque(), Batches()
        self.plans = []
        self.now = self._busy_until = 0.0  # in simulated seconds
        self._launch_seconds = launch_seconds  # of the host
        self._config, self._layout, self._slab_count = config, layout, slab_count
        self._rows, self._cache, self._features, self._adapters = {}, {}, {}, {None: ""}
        self._rng = random.Random(0)
        self._states, self._state_slabs = {}, {}

    def launch(self, plan):
        self.plans.append(plan)
        self._check_shape(plan)
        self._update_rows(plan)
        self._update_features(plan)
        self._draft(plan)
        # As in a layer of a model, the whole step writes before any of it reads.
        if plan.states:
            self._recur(plan)
        self._write(plan)
        began = max(self._busy_until, self.now)
        self.now += self._launch_seconds(plan)
        self._busy_until = max(began + seconds_for(plan), self.now)
        result = self._read(plan)
        if plan.states:
            self._keep_accepted_states(plan, result)
        return Step(plan, result, self, self._busy_until)

    def finish(self, step, masks):
        return step

    def copy(self, copies):
        """A copy takes any time. Meanwhile its destination is spoilt, and its source must last."""
        if copies.loads:
            self._loads.append([(a, b, self._host[a]) for a, b in copies.loads])
        for _, slab in copies.loads:
            self._fill(slab, ({}, None))
        if copies.stores:
            self._stores.append([(a, b, self._content(a)) for a, b in copies.stores])
        for _, slab in copies.stores:
            assert 0 < slab <= self._host_slab_count
            self._host.pop(slab, None)

    @property
    def copy_progress(self):
        loads, stores = self._done
        if self._loads and self._rng.random() < 0.4:
            loads += 1
            for source, destination, content in self._loads.popleft():
                assert (self._host[source], self._content(destination)) == (content, ({}, None))
                self._fill(destination, content)
        if self._stores and self._rng.random() < 0.4:
            stores += 1
            for source, destination, content in self._stores.popleft():
                assert self._content(source) == content
                self._host[destination] = content
        self._done = Batches(loads, stores)
        return CopyProgress(self._done, min(self._host_slab_count, 4 * len(self.plans)))

    def _content(self, slab):
        slots = {place: entry for (of, place), entry in self._cache.items() if of == slab}
        return slots, self._states.get(slab)

    def _fill(self, slab, content):
        self._cache = {slot: entry for slot, entry in self._cache.items() if slot[0] != slab}
        self._cache |= {(slab, place): entry for place, entry in content[0].items()}
        self._states[slab] = content[1]

    def _check_shape(self, plan):
        assert len(set(plan.rows)) == len(plan.rows)
        assert set(plan.rows) <= set(range(self._config.row_count))
        assert min(plan.counts) > 0
        assert sum(plan.counts) <= self._config.token_budget
        assert set(plan.counts[: plan.decode_count]) <= {1, 1 + plan.draft_count}
        assert plan.draft_count <= self._config.max_draft_tokens
        assert self._config.causal or (plan.counts == plan.lengths and plan.decode_count == 0)

    def _update_rows(self, plan):
        self._adapters |= {slot: adapter.digest for slot, adapter in plan.adapter_loads}
        for admission in plan.admissions:
            embeds = isinstance(admission.task, Embedding)
            assert not (embeds and self._config.pools_every_token and admission.computed)
            spans, tokens = admission.images, list(admission.tokens)
            keys = {p: s.key(admission.salt) for s in spans for p in range(s.start, s.end)}
            for position, key in keys.items():
                tokens[position] = key.digest
            adapter = self._adapters[admission.adapter_slot]
            self._rows[admission.row] = Row(tokens, admission.computed, embeds, keys, adapter)
        for row, group, start, slabs in plan.page_grants:
            _, sets, runs = self._layout.groups[group]
            for place, slab in enumerate(slabs, start * runs * sets):
                assert 0 < slab <= self._slab_count
                entry = group, *divmod(place, sets)
                assert entry not in self._rows[row].slabs
                self._rows[row].slabs[entry] = slab

    def _update_features(self, plan):
        for key in plan.evictions:
            del self._features[key]
        for key, _, pixels in plan.encodings:
            assert key not in self._features
            self._features[key] = pixels
        assert sum(key.columns for key in self._features) <= self._config.image_cache_tokens

    def _draft(self, plan):
        """Most drafts are right."""
        for index, yields in zip(plan.rows, plan.yields, strict=True):
            row = self._rows[index]
            for position in range(row.computed + 1, row.computed + yields):
                right = digest(cache_entries(row.tokens[:position], row.adapter))
                row.tokens[position:] = [(right + (self._rng.random() < 0.3)) % DRAWN_IDS]

    def _write(self, plan):
        written = {}
        for index, count, length in zip(plan.rows, plan.counts, plan.lengths, strict=True):
            row = self._rows[index]
            entries = cache_entries(row.tokens, row.adapter)
            for position in range(row.computed, row.computed + count):
                if key := row.keys.get(position):
                    assert self._features[key] == [key.digest]
                for number in range(len(self._layout.specs)):
                    written[self._slot(row, position, number)] = number, entries[position]
            row.computed += count
            assert length - self._config.max_draft_tokens <= row.computed <= length
        assert len(written) == sum(plan.counts) * len(self._layout.specs)
        self._cache |= written
        for slab, _ in written:
            self._states.pop(slab, None)

    def _recur(self, plan):
        """Requests run side by side, so none may touch a slab that another writes."""
        self._state_slabs |= {slabs[0]: slabs for slabs in plan.states.grants}
        readers, writers, written = {}, {}, {}
        entries = zip(plan.rows, plan.counts, plan.states.accesses, strict=True)
        for index, count, (source, saves) in entries:
            row = self._rows[index]
            held = cache_entries(row.tokens, row.adapter)
            assert (source == NO_STATE) == (row.computed == 0)
            for part, slab in enumerate(self._state_slabs[source] if source else ()):
                assert self._states[slab] == (part, held[row.computed - 1])
                readers.setdefault(slab, set()).add(index)
            assert [offset for offset, _ in saves] == sorted({*dict(saves), count})
            for offset, state in saves:
                for part, slab in enumerate(self._state_slabs[state]):
                    assert slab not in written
                    written[slab], writers[slab] = (part, held[row.computed + offset - 1]), index
        assert all(readers.get(slab, {row}) == {row} for slab, row in writers.items())
        self._states |= written
        self._cache = {slot: entry for slot, entry in self._cache.items() if slot[0] not in written}

    def _keep_accepted_states(self, plan, result):
        for index, yields, (_, saves) in zip(
            plan.rows, plan.yields, plan.states.accesses, strict=True
        ):
            if yields > 1:
                own, last = (
                    self._state_slabs[saves[i][1]] for i in (0, len(result.tokens[index]) - 1)
                )
                self._states |= {to: self._states[slab] for to, slab in zip(own, last, strict=True)}

    def _read(self, plan):
        for first, members, length in plan.shared_prefixes:
            assert first + members <= plan.decode_count
            rows = [self._rows[index] for index in plan.rows[first : first + members]]
            assert len({(row.adapter, *row.tokens[:length]) for row in rows}) == 1
            assert all(length < row.computed for row in rows)

        tokens, embeddings = {}, {}
        for index, count, yields in zip(plan.rows, plan.counts, plan.yields, strict=True):
            row = self._rows[index]
            held = cache_entries(row.tokens[: row.computed], row.adapter)
            for number, spec in enumerate(self._layout.specs):
                first = max(row.computed - count + 1 - spec.window, 0) if spec.window else 0
                for position in range(first, row.computed):
                    assert self._cache[self._slot(row, position, number)] == (
                        number,
                        held[position],
                    )
            if row.embeds and row.computed == len(row.tokens):
                embeddings[index] = [digest(held)]
            for position in range(row.computed + 1 - yields, row.computed + 1):
                tokens.setdefault(index, []).append(token := digest(held[:position]) % DRAWN_IDS)
                if position == len(held) or row.tokens[position] != token:
                    row.computed, row.tokens[position:] = position, [token]
                    break
        return StepResult(tokens, embeddings)

    def _slot(self, row, position, number):
        """Give a slab, and the byte in it."""
        group, layer_set, offset = self._layout.placements[number]
        run, place = divmod(
            position, self._layout.page_size // self._layout.groups[group].token_runs
        )
        return row.slabs[group, run, layer_set], offset + place * self._layout.specs[
            number
        ].token_bytes


def common_length(*texts):
    """How many items they all begin with."""
    differences = (i for i, items in enumerate(zip(*texts, strict=False)) if len(set(items)) > 1)
    return next(differences, min(map(len, texts)))


class AnyEncoder:
    def feature_id(self, span):
        return FEATURE_ID

    def feature_count(self, span):
        return span.length

    def takes(self, key, pixels):
        return True


class AnyAdapters:
    def find(self, digest):
        return Adapter(digest, {}) if digest else None


def simulate(
    page_count=64,
    page_size=4,
    layers=FULL_ATTENTION,
    caches_prefixes=True,
    rates=RATES,
    host_pages=0,
    has_draft_head=False,
    launch_seconds=lambda plan: 0,
    **config,
):
    """Give an engine, and the list to which it adds every plan."""
    usual = {"row_count": 8, "token_budget": 64, "queue_limit": 1000, "image_cache_tokens": 256}
    config = SchedulerConfig(**usual | config)
    layers = layers if config.causal else ()
    states = [spec for spec in layers if isinstance(spec, StateSpec)]
    layout = CacheLayout([spec for spec in layers if spec not in states], page_size, states)
    slab_count, budget = (
        page_count * layout.page_slabs + layout.peak_state_slabs,
        config.token_budget,
    )
    limit = page_count * page_size * (3 if any(spec.window for spec in layout.specs) else 1)
    capabilities = Capabilities(
        context_length=layout.longest_context(slab_count, budget, limit),
        vocabulary_size=320,
        embedding_size=1,
        generates=config.causal,
        queue_limit=config.queue_limit,
        takes_images=True,
    )
    runner = SimulatedRunner(
        config, layout, slab_count, host_pages * layout.page_slabs, launch_seconds
    )
    cache = KVCache(
        layout,
        slab_count,
        token_budget=budget,
        caches_prefixes=caches_prefixes,
        has_host_tier=host_pages > 0,
        has_draft_head=has_draft_head,
    )
    scheduler = Scheduler(config, cache, CostModel(rates, {None: 1}))
    helpers = AnyEncoder(), AnyAdapters(), lambda: runner.now
    return Engine(scheduler, runner, capabilities, "", *helpers), runner.plans
