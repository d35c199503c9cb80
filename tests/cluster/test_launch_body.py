"""Launches as Xinference's own client makes them."""

import psutil
import pytest
from xinference_client import RESTfulClient

from tests.api.tiny import write_model
from tests.servers import SMOL, wait_until
from xinf.errors import InvalidRequestError
from xinf.model.trust import check_variables

DESCRIBED = """
    id object created owned_by model_type model_name model_ability model_engine model_format
    model_size_in_billions quantization model_family model_lang context_length replica address
    accelerators
""".split()


def test_a_launch_with_everything_set_can_be_followed_until_it_is_ready(server, tmp_path):
    client = RESTfulClient(server.url)
    uid = client.launch_model(
        "tiny",
        model_uid="everything",
        model_path=str(write_model(tmp_path)),
        model_engine="transformers",
        model_format="pytorch",
        quantization="none",
        replica_config=[{"replica_uid": "only", "devices": [{"worker_ip": "127.0.0.1"}]}],
        request_limits=0,
        envs={"OMP_NUM_THREADS": "1"},
        peft_model_config={"lora_list": [], "image_lora_load_kwargs": None},
        enable_thinking=False,
        enable_virtual_env=False,
        virtual_env_packages=[],
        trust_remote_code=False,
        max_model_len="64",
        tuned_kernels="false",
        wait_ready=False,
    )
    try:
        assert client.get_launch_model_progress(uid)["progress"] < 1
        wait_until(lambda: client.get_launch_model_progress(uid)["stage"] == "ready", "it is ready")
        progress, model = client.get_launch_model_progress(uid), client.describe_model(uid)
        assert model.keys() >= set(DESCRIBED)
        assert (progress["progress"], model["context_length"]) == (1, 64)
        assert progress["engine_reason"] == model["engine_reason"] != ""
        [replica] = progress["replicas"]
        assert replica["replica_uid"] == "only"
        assert psutil.Process(replica["pid"]).environ()["OMP_NUM_THREADS"] == "1"
        reply = server.post("/v1/completions", {"model": uid, "prompt": "a", "max_tokens": 1})
        assert (reply.status_code, "request_limits" in reply.text) == (429, True)

        [worker] = server.get("/v1/workers").json()
        assert (worker["work-ip"], worker["models"][uid]["id"]) == (replica["worker"], uid)
        engines = {engine["name"]: engine for engine in worker["engines"]}
        assert engines.keys() >= {"Transformers", "llama.cpp", "vLLM", "SGLang"}
        assert engines["Transformers"]["problem"] is None
    finally:
        client.terminate_model(uid)


@pytest.mark.parametrize(
    "change",
    [
        {"n_worker": 2},
        {"n_worker": 0},
        {"request_limits": -1},
        {"envs": {"LD_PRELOAD": "x.so"}},
        {"envs": {"CUDA_VISIBLE_DEVICES": "0"}},
        {"envs": {"A=B": "c"}},
        {"envs": {"NCCL_DEBUG": "a\0b"}},
        {"peft_model_config": {"lora_list": [{"lora_name": "a b", "local_path": "/a"}]}},
        {"peft_model_config": {"lora_list": [{"lora_name": "", "local_path": "/a"}]}},
        {"peft_model_config": {"image_lora_fuse_kwargs": {"lora_scale": 1}}},
        {"replica_config": [{"devices": [{}, {}]}]},
        {"enable_virtual_env": True},
        {"virtual_env_packages": ["numpy"]},
        {"virtual_env_find_links": ["/wheels"]},
        {"model_type": "image"},
        {"model_uid": "instances"},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name_without_a_wait(server, change):
    with pytest.raises(RuntimeError, match=f"detail: {next(iter(change))}"):
        RESTfulClient(server.url).launch_model(
            SMOL, model_engine="Transformers", wait_ready=False, **change
        )


def test_the_operator_can_allow_any_variable_but_the_servers_own(monkeypatch):
    with pytest.raises(InvalidRequestError, match="XINF_ALLOW_REMOTE_CODE"):
        check_variables(["VLLM_PLUGINS"])
    monkeypatch.setenv("XINF_ALLOW_REMOTE_CODE", "1")
    check_variables(["VLLM_PLUGINS"])
    with pytest.raises(InvalidRequestError, match="cannot set XOSCAR_AUTH_KEY"):
        check_variables(["XOSCAR_AUTH_KEY"])
