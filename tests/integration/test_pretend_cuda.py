"""The CUDA branches, on the pretend device of tests/support/pretend_cuda, in one launch."""

import pytest

from jagline.trainer import Predictor, Recommender, evaluate, recommend

from support import retrieval
from support.pretend_cuda import jobs, launch, needs_pretend_cuda

pytestmark = needs_pretend_cuda
every_head = pytest.mark.parametrize("head", jobs.HEADS)
both_world_sizes = pytest.mark.parametrize("ranks", [1, 2])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pretend_cuda")


@pytest.fixture(scope="module")
def results(folder):
    return launch(jobs.every_head, folder, world_sizes=(2, 1))


@every_head
@both_world_sizes
def test_a_head_trains_resumes_and_evaluates_as_its_bundle_does_on_a_cpu(results, folder, head, ranks):
    result = results[ranks][0][head]
    expected = {"device": "cuda", "world_size": ranks, "resumed_from_step": jobs.STEPS, "steps": 2 * jobs.STEPS}
    assert {key: result["train"][key] for key in expected} == expected
    on_cpu = evaluate(folder / f"{head}-{ranks}.bundle", jobs.held_out(head))
    metric = "ndcg@10" if head in jobs.RETRIEVERS else "logloss"
    tolerance = 1e-5 if result["precision"] == "fp32" else 0.03
    assert result["evaluated"][metric] == pytest.approx(on_cpu[metric], abs=tolerance)


@both_world_sizes
@pytest.mark.parametrize("head", jobs.PUBLISHING)
def test_the_ranks_publish_the_model_that_they_evaluate(results, folder, head, ranks):
    published, exported = (folder / f"{head}-{ranks}.{kind}" for kind in ("published", "bundle"))
    assert evaluate(published, jobs.held_out(head)) == evaluate(exported, jobs.held_out(head))


@every_head
@both_world_sizes
def test_no_step_waits_for_the_device_and_every_stream_is_recorded(results, head, ranks):
    for rank in results[ranks]:
        result = rank[head]
        assert result["watched_steps"] == 2 * (jobs.STEPS - 1)
        assert result["unrecorded"] == []
        if jobs.has_dynamic_tables(head):
            assert len(result["waits"]) == result["watched_steps"], result["waits"]
            assert all("embeddings/" in wait for wait in result["waits"])
        else:
            assert result["waits"] == []


@pytest.mark.parametrize("head", list(filter(jobs.has_whole_tables, jobs.RANKERS)))
def test_on_one_gpu_torchrec_does_not_wait_either(results, head):
    assert results[1][0][head]["all_waits"] == 0
    assert results[2][0][head]["all_waits"] > 0


@pytest.mark.parametrize("head", jobs.RANKERS)
def test_scores_in_bf16_do_not_tie(results, head):
    assert results[1][0][head]["distinct_bf16_scores"] >= 0.99 * len(jobs.MANY_ROWS)


def test_a_cpu_scores_a_run_trained_in_bf16_as_its_bundle_does(results, folder):
    head = next(head for head in jobs.RANKERS if results[1][0][head]["precision"] == "bf16")
    run, bundle = (evaluate(folder / name, jobs.HELD_OUT) for name in (f"{head}-1", f"{head}-1.bundle"))
    assert run["logloss"] == pytest.approx(bundle["logloss"], abs=1e-6)


def test_recommend_and_the_server_compute_on_the_device_what_a_cpu_does(results, folder):
    found = results[1][0]["stored"]
    retriever, ranker = (folder / f"{next(iter(heads))}-1.bundle" for heads in (jobs.RETRIEVERS, jobs.RANKERS))
    history = retrieval.histories(jobs.LOG)["u1"]
    allowed = [f"i{n}" for n in range(20)]
    assert found["devices"] == ["cuda", "cuda"]
    assert found["lists"] == recommend(retriever, jobs.LOG)["items"].to_pylist()
    assert found["served"] == Recommender.load(retriever).recommend(history, allowed=allowed)[0]
    assert found["scores"] == pytest.approx(Predictor.load(ranker).predict(jobs.HELD_OUT).tolist(), abs=1e-5)


def test_a_pipeline_trains_its_ranker_on_the_device_and_ranks_there_as_a_cpu_does(results, folder):
    metrics = results[2][0]["pipeline"]
    assert metrics["train"]["device"] == "cuda" and metrics["pipeline"]["ranker"]
    on_cpu = recommend(folder / "pipeline", jobs.MIXED_LOG[:110])["scores"].to_pylist()
    assert results[1][0]["pipeline"] == [pytest.approx(scores, abs=1e-3) for scores in on_cpu]


def test_a_search_in_many_blocks_waits_only_for_its_items_and_scores(results):
    assert len(results[1][0]["stored"]["search_waits"]) == 2


def test_attention_does_not_go_to_cudnn(results):
    assert not results[1][0]["cudnn_attention"]


def test_a_job_starts_beside_torchs_cached_blocks_and_prefetch_counts_all_pinned_bytes(results):
    batches = results[1][0]["batch_bytes"]
    assert batches and all(batch["counted"] == batch["pinned"] for batch in batches), batches


def test_planted_bugs_are_caught(results):
    found = results[1][0]
    (reading,) = set(found["a value is read"]["waits"])
    assert reading.startswith("aten::_local_scalar_dense at tests/support/pretend_cuda/jobs.py")
    assert {wait.split()[0] for wait in found["the loss is read at once"]["waits"]} == {"Event.synchronize"}
    assert "Expected all tensors to be on the same device" in found["mixed devices"]["error"]
    assert found["no record_stream"]["unrecorded"]
