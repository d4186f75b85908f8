"""vLLM's scheduler and worker, with the guard inside. vLLM can't start if either fails to load."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

from endlens.errors import ModelError
from endlens.scoring import Judge
from endlens.vllm.ledger import Ledger, Ruling, Share
from endlens.vllm.marks import KEY, REPORTS, Delivery, Order
from endlens.vllm.tap import Tap
from endlens.vllm.tapes import Memo

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as _Worker
else:
    from vllm.v1.worker.gpu_worker import Worker as _Worker

_ENDINGS = {
    "stopped": (RequestStatus.FINISHED_ABORTED, FinishReason.ABORT, KEY),
    "length": (RequestStatus.FINISHED_LENGTH_CAPPED, FinishReason.LENGTH, None),
}


class Worker(_Worker):
    """It asks for the auxiliary states that EAGLE-3 drafters use, which survive compilation."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        runner, judge = self.model_runner, _judge_of(self.vllm_config)
        model = runner.get_model()
        if runner.use_aux_hidden_state_outputs or not hasattr(model, "set_aux_hidden_state_layers"):
            raise ModelError(f"vLLM does not give endlens the states of {type(model).__name__}.")
        model.set_aux_hidden_state_layers(judge.scorer.layers)
        runner.use_aux_hidden_state_outputs = True
        self._tap = Tap(judge)
        self._deliver: Callable[[], Delivery] | None = None

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        output, runner = super().execute_model(scheduler_output), self.model_runner
        order: Order | None = getattr(scheduler_output, KEY, None)
        if order and self.rank == 0 and (state := runner.execute_model_state):
            if hasattr(state, "input_batch"):  # the V2 runner
                names, edges = state.input_batch.req_ids, state.input_batch.query_start_loc_np
            else:
                names, edges = runner.input_batch.req_ids, runner.query_start_loc.np
            edges = edges[: len(names) + 1].tolist()
            self._deliver = self._tap.take(order, names, edges, state.aux_hidden_states or ())
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        output, deliver, self._deliver = super().sample_tokens(grammar_output), self._deliver, None
        return _Later(output, deliver) if deliver else output


@dataclass
class _Scored(ModelRunnerOutput):
    delivery: Delivery | None = None


class _Later(AsyncModelRunnerOutput):
    def __init__(self, output: Any, deliver: Callable[[], Delivery]) -> None:
        self._output, self._deliver = output, deliver

    def get_output(self) -> _Scored:
        is_async = isinstance(self._output, AsyncModelRunnerOutput)
        output = self._output.get_output() if is_async else self._output
        plain = {each.name: getattr(output, each.name) for each in fields(ModelRunnerOutput)}
        return _Scored(**plain, delivery=self._deliver())

    def get_kv_connector_output(self) -> None:
        return None


def scheduler(*args: Any, vllm_config: Any, **kwargs: Any) -> Any:
    kind = _AsyncGuarded if vllm_config.scheduler_config.async_scheduling else _Guarded
    return kind(*args, vllm_config=vllm_config, **kwargs)


class _Guarded(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Twice vLLM's own cache, since the two don't forget in quite the same order.
        blocks = 2 * self.kv_cache_config.num_blocks * self.block_size // self.hash_block_size
        memo = Memo(self.hash_block_size, blocks)
        self._ledger = Ledger(_judge_of(self.vllm_config), memo, self.max_model_len)
        self._shares: dict[int, dict[str, Share]] = {}

    def add_request(self, request: Any) -> None:
        extra = getattr(request.sampling_params, "extra_args", None) or {}
        mark = None if request.resumable else extra.get(KEY)
        request.account = self._ledger.open(mark, request.all_token_ids, request.block_hashes)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step, shares = super().schedule(*args, **kwargs), {}
        for name, count in step.num_scheduled_tokens.items():
            request, drafts = self.requests[name], step.scheduled_spec_decode_tokens.get(name, ())
            start = request.num_computed_tokens - count
            shares[name] = Share(request.account, start, count, len(drafts))
        if shares:
            setattr(step, KEY, order := self._ledger.order(shares))
            self._shares[order.step] = shares
        return step

    def update_from_output(self, step: Any, output: Any) -> Any:
        if (order := getattr(step, KEY, None)) is None:
            return super().update_from_output(step, output)
        sampled = {
            name: tokens
            for name, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False)
            if (request := self.requests.get(name)) and not request.is_finished()
        }
        shares, delivery = self._shares.pop(order.step), getattr(output, "delivery", None)
        rulings = self._ledger.settle(order, shares, sampled, delivery)
        ended = [
            (request.client_index, last)
            for name, ruling in rulings.items()
            for request in [self.requests[name]]
            if (last := self._enforce(request, ruling, sampled[name]))
        ]
        outputs = super().update_from_output(step, output)  # it skips the requests that ended
        for client, last in ended:
            (batch := outputs.setdefault(client, EngineCoreOutputs())).outputs.append(last)
            if (packed := getattr(batch, "packed_logprobs", None)) is not None:  # since 0.36
                packed.cu_num_generated_tokens.append(len(packed.logprobs))
        if reports := {name: ruling.reports for name, ruling in rulings.items() if ruling.reports}:
            for each in (each for batch in outputs.values() for each in batch.outputs):
                if each.request_id in reports:  # the field is free, since connectors are refused
                    each.kv_transfer_params = {KEY: REPORTS.dump_json(reports[each.request_id])}
        return outputs

    def _enforce(self, request: Any, ruling: Ruling, tokens: list[int]) -> Any:
        """Returns the last output of a request that ends here."""
        if ruling.ending is None:
            if ruling.last_tokens:
                del tokens[ruling.last_tokens :]
                request.max_tokens = request.num_output_tokens + len(tokens)
            return None
        status, reason, cause = _ENDINGS[ruling.ending]
        self.finish_requests(request.request_id, status)
        stats = {"events": request.take_events(), "prefill_stats": request.take_prefill_stats()}
        return EngineCoreOutput(
            request.request_id, [], finish_reason=reason, stop_reason=cause, **stats
        )


class _AsyncGuarded(_Guarded, AsyncScheduler):
    pass


def _judge_of(config: Any) -> Judge:
    return Judge.load(config.additional_config[KEY]["guard"])
