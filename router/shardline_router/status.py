"""The router at one moment, as GetStatus tells it."""

import os

from shardline_protos import cache_tokens, phase_name, stage_of, swap_tokens
from shardline_protos import inference_pb2 as api
from shardline_router.cluster.group import Group, Member
from shardline_router.cluster.identity import weights_of
from shardline_router.cluster.roster import Absence
from shardline_router.engine import Engine


def status_of(engine: Engine) -> api.GetStatusResponse:
    return api.GetStatusResponse(
        model=engine.model.name,
        router_pid=os.getpid(),
        waiting=engine.dispatcher.waiting,
        running=engine.dispatcher.running,
        kv_cache_usage=engine.dispatcher.kv_cache_usage,
        groups=[_group_status(group) for _, group in sorted(engine.membership.groups.items())],
        max_model_len=engine.model.spec.max_model_len,
        draining=engine.draining,
        cancelled=engine.monitor.cancelled,
        revision=engine.model.spec.revision,
        adapter_revisions={each.name: each.revision for each in engine.model.adapters},
        reloading=engine.reloading,
    )


def _group_status(group: Group) -> api.GroupStatus:
    return api.GroupStatus(
        name=group.name,
        state=group.state,
        epoch=group.epoch.number,
        steps=group.steps,
        shards=[_shard_status(member) for _, member in sorted(group.members.items())],
        tp=group.roster.tp,
        pipeline_parallel_size=group.roster.stages,
        kv_cache_tokens=cache_tokens(group.capacity) if group.ready else 0,
        swap_tokens=swap_tokens(group.capacity) if group.ready else 0,
        degraded=group.degraded,
        missing=[_missing_rank(*each) for each in sorted(group.roster.absent.items())],
        resize_error=group.resize_error,
        weights=weights_of(group.model),
    )


def _missing_rank(rank: int, absence: Absence) -> api.MissingRank:
    return api.MissingRank(
        rank=rank,
        seconds=absence.seconds,
        cause=absence.cause,
        pid=absence.pid,
        unresponsive=absence.unresponsive,
    )


def _shard_status(member: Member) -> api.ShardStatus:
    report = member.report
    return api.ShardStatus(
        rank=member.rank,
        pid=report.pid,
        host=report.host,
        device=report.device,
        all_reduce=report.all_reduce,
        phase=phase_name(report.phase),
        progress=report.progress,
        stage=stage_of(report.partition)[0],
        link=report.link,
    )
