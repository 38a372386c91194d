"""The drop-in route against stock ComfyUI on the same models. host/run.py does the running, in ComfyUI's Python."""

import os
from unittest import mock

import pytest
from cases import DROP_IN
from comfy_home import needs_comfy
from host_results import on_workers, run

pytestmark = [pytest.mark.host, needs_comfy]
PRODUCTS = {
    "int8_tensorwise": "int8_linear",
    "int8 with a LoRA": "int8_linear",
    "int8 sharded": "int8_linear",
    "float8_e4m3fn": "_scaled_mm",
    "fp8_e4m3fn_fast": "_scaled_mm",
    "fp8_e4m3fn": "addmm",
}
LONG = "family .* [12]$|pack 3|compiled|another machine|odd cards"
LONG += "|bands (2|3 .* (one|row|rows)$|3 HunyuanVideo 1.5)|choice of bands|starting|unet 2"
MAIN = "family (flux|qwen|wan) 2|pack 2 (GGUF loader|TeaCache), unguided|stock (ring|shard)$|broken link"
WHOLE = 0.2  # of a tiny model's linear work may stay whole, in its embedders and its head


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """All but the long ones, with gloo unable to start, as on some builds of torch for Windows."""
    with mock.patch.dict(os.environ, GLOO_DEVICE_TRANSPORT="none"):
        return run(tmp_path_factory.mktemp("results"), f"^(?!{LONG}|loss)", arguments="--supports-fp8-compute")


@pytest.fixture(scope="module")
def long_results(tmp_path_factory):
    return run(tmp_path_factory.mktemp("long results"), f"^({LONG})")


def check_family(found, job, ranks, tolerance=1e-4):
    assert found["plain"] < tolerance
    assert found["lora"] < tolerance < 0.05 < found["lora_effect"]
    if job == "wan_causal":
        (note,) = found["notes"]
        assert "Causal Forcing" in note
    else:
        assert on_workers(found)
        assert on_workers(found["plain ran"])
        assert found["share"] <= WHOLE + (1 - WHOLE) / ranks


def check_products(found, product, tolerance=1e-4):
    assert on_workers(found)
    assert found["ranks"] == [found["stock"]] * 2
    assert found["difference"] < tolerance
    assert product is None or sum(count for name, count in found["stock"].items() if product in name) >= 18


@pytest.mark.parametrize("job", DROP_IN)
def test_a_family_matches_stock_with_and_without_a_lora(results, job):
    check_family(results(f"family {job} 3"), job, 3)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("job", DROP_IN)
def test_a_family_matches_stock_on_fewer_ranks(long_results, job, ranks):
    check_family(long_results(f"family {job} {ranks}"), job, ranks)


@pytest.mark.long
def test_a_slower_worker_on_another_machine_gets_the_patches_and_fewer_tokens(long_results):
    found = long_results("another machine")
    assert found["difference"] < 1e-4
    assert on_workers(found)
    assert found["tokens"][0] > 1.5 * found["tokens"][1] > 0


@pytest.mark.long
def test_compiled_blocks_match_stock(long_results):
    for name, found in long_results.all("compiled", 3).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert (found["shortcuts"] > 0) == (name != "with a patch"), name


@pytest.mark.parametrize("job", ["flux", "flux2", "qwen", "z_image", "wan", "krea2", "hunyuan_video15", "chroma"])
def test_the_blocks_of_most_families_take_the_shortcut(results, job):
    assert results(f"family {job} 3")["shortcuts"] > 0


@pytest.mark.long
def test_no_stale_graph_is_replayed_and_each_block_traces_whole(long_results):
    runs = long_results("odd cards with graphs")
    for name, found in runs.items():
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert len(found["traces"]) <= {"again": 0, "layout": 0, "flux": 2, "z_image": 3}.get(name, 1), name
        for operations in found["traces"]:
            assert "lockstep.comfyui_attention.default" in operations, name
            assert not {"item", "tolist", "cpu", "nonzero"} & set(operations), name
    assert all(runs[name]["traces"] for name in runs.keys() - {"again", "layout"})


def test_a_patched_block_takes_the_shortcut_only_while_no_patch_reaches_inside_it(results):
    """Two blocks run in four forwards, and the second is touched in the last two."""
    for way, found in results.all("inside by", 5).items():
        assert on_workers(found), way
        assert found["difference"] < 1e-4, way
        assert found["shortcuts"] == (8 if way == "nothing" else 6), way
        assert way == "nothing" or found["effect"] > 0.01


def test_patches_run_split_on_three_ranks(results):
    for name, found in results.all("patch", 22).items():
        assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        assert on_workers(found), name
        assert found["share"] < 0.5, name
    assert results("patch patches before the node")["afterwards"] < 1e-4


def test_what_cannot_be_sent_runs_as_stock_with_one_warning(results):
    for name, found in results.all("left", 4).items():
        assert found["difference"] < 1e-4 < 0.02 < found["effect"], name
        (note,) = found["notes"]
        assert "on one GPU, because" in note, name
        assert found["afterwards"] < 1e-4, name
        assert on_workers(found["afterwards ran"]), name


def check_edit(found, name):
    assert found["difference"] < 1e-4 < 0.02 < found.get("effect", 1), name
    if "afterwards" in found:
        assert found["afterwards"] < 1e-4, name
        assert on_workers(found["afterwards ran"]), name


def test_the_workers_run_the_model_as_a_node_has_edited_it(results):
    for name, found in results.all("edit", 12).items():
        check_edit(found, name)
        assert on_workers(found), name


def test_a_forward_that_changes_a_weight_runs_in_comfyui_and_the_rest_on_the_workers(results):
    found = results("once at home")
    check_edit(found, "")
    assert (found["at home"], found["forwards"], found["notes"]) == (1, 3, [])


def test_padded_prompts_masks_and_loras_give_stocks_result(results):
    for name, found in results.all("core", 9).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert "unequal" not in name or found["layouts"] == ["cfg 2"], name


@pytest.mark.parametrize(("ranks", "source"), [(2, "results"), pytest.param(3, "long_results", marks=pytest.mark.long)])
def test_the_usual_packs_keep_every_forward_on_the_workers(request, ranks, source):
    results = request.getfixturevalue(source)
    for name, found in results.all(f"pack {ranks}", 26).items():
        check_edit(found, name)
        if "places" in name:
            assert "has its own plan" in found["notes"].pop()
        assert on_workers(found), name


def check_generated(found):
    assert {seed: case for seed, case in found.items() if not case["difference"] < case["allowed"]} == {}
    assert sum(case["allowed"] > 1e-4 for case in found.values()) <= 0.01 * len(found)
    stayed = sum(case["stayed"] for case in found.values())
    print(f"{stayed} of {len(found)} stayed on the workers")
    assert stayed >= 0.9 * len(found)


def test_generated_edits_give_stocks_result(results):
    check_generated(results.all("generated", 10) | results.all("hard", 3))


@pytest.mark.long
def test_many_generated_edits(tmp_path):
    count = int(os.environ.get("LOCKSTEP_SOAK_EDITS", 100))
    with mock.patch.dict(os.environ, LOCKSTEP_EDITS=f"10 {10 + count}"):
        check_generated(run(tmp_path, "^generated").all("generated", count))


def test_a_corrupt_link_or_a_wrong_rule_gives_stocks_result_and_a_note(results):
    for name, found in results.all("broken", 3).items():
        assert found["difference"] == found["forwards"] == 0, name
        assert "a check found that a block's result" in found["notes"][0], name
        assert on_workers(found["next"]), name


def test_a_block_is_proved_once_for_each_size_and_layout(results):
    assert results("proofs") == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_16_bits_match_stock_in_the_same_dtype(results, dtype, tolerance):
    for name, found in results.all(dtype, 5).items():
        assert found["dtype"] == f"torch.{dtype}", name
        assert found["difference"] < 2 * tolerance, name
        assert on_workers(found), name
        assert name == "ltx2" or found["shortcuts"] > 0, name


def test_the_main_jobs_on_gloo(tmp_path):
    with mock.patch.dict(os.environ, LOCKSTEP_TEST_TRANSPORT="gloo"):
        results = run(tmp_path, f"^({MAIN})")
    assert len(results) == 8
    for name in results:
        found = results(name)
        assert found["link"] == "gloo", name
        assert max(found.get(figure, 0) for figure in ("difference", "plain", "lora")) < 1e-4, name
        assert on_workers(found) == (name != "broken link"), name


def test_stock_nodes_and_config_inputs_work_unchanged(results):
    for name, found in results.all("stock", 20).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name


def test_the_layout_follows_the_number_of_conditions(results):
    assert results("layouts") == [["cfg 2", [3, 3]], ["ulysses 2", [3, 3]]]


def test_a_batch_areas_and_windows_go_apart_and_exchange_nothing(results):
    for name, found in results.all("apart", 14).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert found["exchanges"] == 0, name


def test_what_cannot_go_apart_has_its_tokens_split(results):
    for name, found in results.all("split", 6).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert found["layouts"][-1] == "ulysses 2", name
    assert results("split odd window")["layouts"][0] == "cfg 2"


def test_gathering_keys_is_exact_and_the_8_bit_wire_is_close(results):
    for name, found in results.all("keys", 3).items():
        assert found["difference"] < 1e-4, name
        assert on_workers(found), name
        assert found["layouts"] == ["keys 2"], name
    assert 1e-4 < results("narrow")["difference"] < 0.1
    assert on_workers(results("narrow"))


def test_a_vaes_tiles_run_on_both_ranks_and_give_stocks_tiled_result(results):
    for name, found in results.all("tiles", 9).items():
        assert found["difference"] < 1e-5 < 0.01 < found["spread"], name
        assert min(found["tiles"]) > 0, name
        assert found["notes"] == [], name


def test_a_vae_without_tiles_to_share_runs_as_stock(results):
    for name, found in results.all("untiled", 2).items():
        assert (found["difference"], found["tiles"]) == (0, []), name
    for name, found in results.all("unshared", 1).items():
        assert found["difference"] == 0, name
        assert "on one GPU, because" in found["notes"][0], name


def check_bands(found, name):
    assert found["difference"] < 1e-4 < 0.1 < found["spread"], name
    assert found["notes"] == [], name
    assert sum(rows > 0 for rows in found["rows"]) > 1, name
    assert found["loaded here"] == 0, "ComfyUI must evict nothing for it"
    assert found["draws on alike"], name


def test_plain_vae_nodes_give_stocks_result_in_bands(results):
    """A gather would have given the call back to ComfyUI, with a note."""
    for name, found in (results.all("bands 3", 12) | results.all("banded", 4)).items():
        check_bands(found, name)


@pytest.mark.long
def test_every_vae_in_bands_at_every_size(long_results):
    for ranks, count in ((2, 55), (3, 43)):
        for name, found in long_results.all(f"bands {ranks}", count).items():
            check_bands(found, name)
            assert (0 in found["rows"]) == (ranks == 3 and name.endswith("two rows")), name


@pytest.mark.parametrize(("ranks", "source"), [(3, "results"), pytest.param(2, "long_results", marks=pytest.mark.long)])
def test_a_unets_convolutions_run_in_bands_unless_it_has_too_few_rows(request, ranks, source):
    for name, found in request.getfixturevalue(source).all(f"unet {ranks}", 3).items():
        height = int(name.split()[-1])
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert (len(found["rows"]), sum(found["rows"])) == ((ranks, height) if height > 3 else (0, 0)), name


def test_a_vae_that_would_gather_goes_back_to_comfyui(results):
    found = results("unbanded without a rule")
    (note,) = found["notes"]
    assert "cumsum" in note
    assert (found["difference"], found["rows"], found["loaded here"]) == (0, [], 1)


@pytest.mark.long
def test_a_vae_takes_bands_only_where_they_pay_and_starts_no_pool_for_little(long_results):
    found = long_results("choice of bands")
    check_bands(found["large"], "large")
    for name in ("small", "whole", "no pool"):
        assert (found[name]["difference"], found[name]["rows"], found[name]["notes"]) == (0, [], []), name
    assert found["same pool"]
    assert found["held"] == [2, 2], "the sampler's model stays beside the VAE"


def test_the_step_cache_skips_only_below_its_threshold(results):
    (exact, none), (lossy, most) = results("step cache").values()
    assert exact < 1e-4 < lossy < 0.5
    assert (none, most) == (0, 7)


@pytest.mark.parametrize("form", PRODUCTS)
def test_each_rank_calls_the_products_that_stock_does(results, form):
    check_products(results(f"products {form}"), PRODUCTS[form])


def test_a_gguf_file_stays_packed_and_takes_loras(results):
    for found in results.all("gguf", 2).values():
        assert max(found["plain"], found["lora"]) < 5e-3, "its values pass through fp16"
        assert found["size"] < 0.4
        assert on_workers(found)
        assert found["shortcuts"] > 0


def test_an_all_in_one_file(results):
    assert results("checkpoint")["difference"] < 1e-4
    assert on_workers(results("checkpoint"))


def test_an_odd_file_gives_what_stock_gives_and_keeps_the_pool(results):
    """But where stock passes on the reader's own error, our loader names the file."""
    for name, found in results.all("odd", 3).items():
        stock, ours = found["outcomes"]
        if name == "not_a_model":
            assert ours == stock
        else:
            assert stock.startswith("SafetensorError"), name
            assert (
                ours
                == f"InputError: {name}.safetensors is truncated or damaged, or is no model file. Download it again."
            )
        assert found["warm"], name


def test_a_file_replaced_on_disk_never_gives_other_weights(results):
    found = results("replaced on disk")
    assert max(case["difference"] for case in found.values()) < 1e-4
    assert all(map(on_workers, found.values()))


def test_a_run_places_once_and_sends_each_prompt_once(results):
    found = results("traffic")
    assert [found["calls"][name] for name in ("OpenModel", "Deliver", "PlaceModel")] == [1, 1, 1]
    assert on_workers(found)
    later_steps = found["kept"][len(found["kept"]) // 3 :]
    assert sum(found["kept"]) > 0 == sum(later_steps)


def test_a_cancel_ends_within_one_block(results):
    found = results("cancel")
    assert found["blocks"] == [1, 1]
    assert on_workers(found)
    assert found["after"] < 1e-4
    assert found["warm"]


def test_an_error_on_every_rank_is_stocks_own_and_keeps_the_pool(results):
    found = results("alike_error")
    assert found["errors"][0] == "ValueError: this patch is broken"
    assert found["errors"][1].startswith("RuntimeError")
    assert on_workers(found)
    assert found["after"] < 1e-4
    assert found["warm"]


def test_models_and_loras_in_turn(results):
    assert len(results("in_turn")) == 10
    assert max(found["difference"] for found in results("in_turn")) < 1e-4
    assert all(map(on_workers, results("in_turn")))


def test_comfyui_gets_the_room_that_it_asks_for_on_its_own_card(results):
    found = results("room_for_the_vae")
    own_card, other_card = found["freed"]
    assert 1 <= own_card < 2
    assert other_card == found["again"] == 0
    assert found["back"]
    assert on_workers(found)


def test_unload_models_frees_the_workers_and_the_next_job_loads_again(results):
    found = results("unloaded")
    assert all(found["before"])
    assert found["after"] == [0, 0]
    assert found["again"] == 0
    assert on_workers(found)


def test_a_run_keeps_no_model_alive(results):
    assert results("no_cycle") == [True] * 4


def test_comfyui_never_imports_diffusers_for_safetensors(results):
    assert results("diffusers imported") is False


def test_a_changed_internal_breaks_this_route_alone(results):
    is_plain, (notice,), pipelines = results("broken_internal")
    assert is_plain
    assert "needs an update" in notice
    assert pipelines == 1


def test_with_one_card_in_all_no_worker_starts(results):
    assert results("one card in all") == {
        "why": "this machine has only one",
        "notes": [],
        "stages": 0,
        "pool": False,
        "difference": 0,
    }


def test_where_one_card_is_fastest_comfyui_runs_the_model_and_the_planner_learns_from_it(results):
    found = results("one card is fastest")
    assert "no faster" in found["why"]
    assert found["stages"] == found["difference"] == len(found["notes"]) == 0
    assert found["learnt"] == ["one rank, replicate"] * 2


def test_a_new_prompt_or_seed_moves_no_weights_and_a_new_strength_merges_once(results):
    for name, found in results("changes").items():
        assert on_workers(found), name
        assert found["difference"] < 1e-4, name
        assert found["delivered"] == (["patches"] if name == "strength" else []), name
        assert found["copied"] == found["merged here"] == 0, name
        assert (found["merged in stock"] > 0) == (name == "strength"), name


def test_files_are_read_ahead_in_the_order_of_need_and_within_the_ram(results):
    assert results("read ahead") == {"order": ["wan22_i2v", "wan22_i2v_low"], "chunks": [3, 1, 0]}


@pytest.mark.long
def test_under_the_switch_only_a_long_job_waits_for_the_workers(long_results):
    found = long_results("starting")
    assert found["short"] == {"why": found["short"]["why"], "stages": 0, "state": "starting", "tiles": []}
    assert "still starting" in found["short"]["why"]
    assert on_workers(found["long"])
    assert found["starts"] == 1


@pytest.mark.long
def test_a_start_that_fails_in_the_background_is_the_next_jobs_reason(long_results):
    found = long_results("starting in vain")
    assert "did not start" in found["error"]
    assert "press Start" in found["notes"][0]
    assert found["difference"] == 0


def test_no_vae_goes_to_cpu_ranks_from_another_kind_of_device(results):
    found = results("other devices")
    assert len(found) == 24
    for name, case in found.items():
        assert case == {"difference": 0, "took the pool": False}, name


def test_room_for_a_vae_is_made_on_visible_cards_and_leaves_the_shards(results):
    for name, found in results("room for a shared vae").items():
        assert found["asked"] == ["cuda:0"], name
        assert found["on the workers"], name
        assert found["difference"] < 1e-4, name
        assert found["kept"] >= 1, name


def test_making_room_takes_only_the_shards_that_it_needs(results):
    found = results("room beside shards")
    assert all(0.5 < kept < 1 for kept in found["kept"])
    assert found["back"]
    assert on_workers(found)
    assert found["difference"] < 1e-4


def test_weights_that_leave_a_card_go_back_to_the_shared_pages_and_are_not_pinned(results):
    for found in results.all("stay shared", 2).values():
        assert found["loaded"] == 0 < 0.2 < found["partly freed"] < found["freed"] == 1
        assert found["pinned"] == 0


def test_comfyui_and_the_workers_together_pin_what_comfyui_alone_may(results):
    """It may pin 8 GB and has pinned 3. In turn its limit, the model's size and the free RAM decide."""
    assert results("pinning") == [[5, 3], [2, 6], [1, 7], 8]


def test_a_kernel_that_gives_no_log_sum_exp_gets_no_ring(results):
    assert results("ring by kernel") == {"sage 1": False, "sage 2": True, "xformers": False, "pytorch": True}


@pytest.mark.long
def test_unlike_cards_share_the_tokens_by_their_time_for_a_real_block(long_results):
    found = long_results("odd cards unlike")["fp32"]
    fast, slow, other = found["tokens"]
    assert on_workers(found)
    assert 0 < 2 * slow < min(fast, other)
    assert found["difference"] < 1e-4


@pytest.mark.long
def test_a_card_that_is_too_old_or_too_full_is_left_out(long_results):
    old, full = long_results("odd cards unlike")["bf16"], long_results("odd cards small")
    assert old["tokens"][2] == full["tokens"][1] == full["held"][1] == 0
    for found, tolerance in ((old, 2e-2), (full, 1e-4)):
        (note,) = found["notes"]
        assert "too small or too old" in note
        assert found["at home"] == 0 < found["forwards"]
        assert found["difference"] < tolerance
