"""`_upstream/README.md` lists all that we do to other libraries, and each row still fits the library."""

import ast
import inspect
import re
from importlib import import_module
from importlib.metadata import version

import pytest
import transformers
from accelerate import Accelerator
from packaging.version import Version
from processes import ROOT, run
from torch.utils.data import DataLoader
from training import arguments, language_model, rows

from hf_detonation import DetonationPlugin, DetonationTrainer, FlexDeMo

PACKAGE = ROOT / "hf_detonation"
README = (PACKAGE / "_upstream/README.md").read_text()


def listed(section=""):
    text = README.partition(f"## {section}")[2].partition("\n## ")[0] if section else README
    return [name for cell in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE) for name in re.findall("`(.*?)`", cell)]


def attributes(section=""):
    return {name.partition(".")[2] for name in listed(section)}


TRAINER, ACCELERATOR = "transformers:Trainer", "accelerate:Accelerator"
LATER = Version(version("torch")).release >= (2, 16)
MODEL, FSDP = "transformers:PreTrainedModel", "torch.distributed.fsdp._fully_shard"
DPO, GRPO = "trl:DPOTrainer", "trl:GRPOTrainer"
# For each row, the upstream code that uses the name as we assume, and words that stand in that code.
PINS = {
    "Trainer.__init__": (f"{TRAINER}.__init__", "callbacks:", "optimizers:", "optimizer_cls_and_kwargs:"),
    "Accelerator.__init__": (f"{ACCELERATOR}.__init__", "fsdp_plugin=fsdp_plugin"),
    "optim.register_optimizer_step_pre_hook": (
        "torch.optim:Optimizer.profile_hook_step",
        "_global_optimizer_pre_hooks",
    ),
    "PartialState._shared_state": ("accelerate:PartialState.__init__", "self.__dict__ = self._shared_state"),
    "PartialState._cpu": ("accelerate:PartialState.__init__", "self._cpu = cpu"),
    "training_args.is_torch_bf16_gpu_available": (
        "transformers:TrainingArguments",
        "if not self.use_cpu and not is_torch_bf16_gpu_available()",
    ),
    "AcceleratorState._shared_state": ("accelerate.state:AcceleratorState.__init__", "= self._shared_state"),
    "AcceleratorState._reset_state": ("accelerate.state:AcceleratorState._reset_state", "_shared_state.clear()"),
    "accelerator.fsdp2_prepare_model": (f"{ACCELERATOR}._prepare_fsdp2", "model = fsdp2_prepare_model(self, model)"),
    "operations._gpu_gather": ("accelerate.utils.operations:gather", "return _gpu_gather(tensor)"),
    "operations._gpu_gather_object": ("accelerate.utils.operations:gather_object", "return _gpu_gather_object("),
    "trl.prepare_fsdp": (f"{DPO}.__init__", "= prepare_fsdp(self.ref_model, self.accelerator)"),
    "Accelerator.is_main_process": (f"{DPO}._precompute_ref_logps", "if self.accelerator.is_main_process:"),
    "Dataset._get_cache_file_path": (f"{DPO}._precompute_ref_logps", "cache_file = dataset._get_cache_file_path("),
    "IterableDataset._ex_iterable": (
        "datasets:iterable_dataset",
        *("self._ex_iterable", "self.ex_iterables", "self.num_times", "self.split_when_sharding"),
        *("self.max_input_shards", "self.kwargs = kwargs", "self.generator = generator", "self.function = function"),
    ),
    "IterableDataset._epoch": ("datasets:IterableDataset", "return int(self._epoch)"),
    "IterableDataset._distributed": ("datasets:IterableDataset", "if self._distributed:"),
    "DataLoader.__init__": ("torch.utils.data:DataLoader.__init__", "batch_sampler:", "collate_fn:"),
    "DataLoaderShard.__iter__": (
        "accelerate.data_loader:DataLoaderShard.__iter__",
        *("self.begin()", "self.end_of_dataloader = True", "self.iteration += 1", "self.end()"),
    ),
    "operations.PartialState": ("accelerate.utils.operations:reduce", "= PartialState()", "/= state.num_processes"),
    "Accelerator.gather_for_metrics": (f"{ACCELERATOR}.gather_for_metrics", "[: self.gradient_state.remainder]"),
    "Dataset._fingerprint": ("datasets:Dataset.__init__", "self._fingerprint"),
    "wandb.init": (
        "transformers.integrations:integration_utils",
        *("_wandb.init(", "_ml_flow.start_run(", "_trackio.init(", "comet_ml.start(", "_swanlab.init(", "Task.init("),
    ),
    "WandbCallback._initialized": ("transformers.integrations:WandbCallback.on_train_begin", "not self._initialized:"),
    "Accelerator.init_trackers": (ACCELERATOR, "for tracker in self.log_with:", "tracker.start()"),
    "Accelerator.log": (ACCELERATOR, "for tracker in self.trackers: tracker.log(values"),
    "Accelerator.get_tracker": (f"{ACCELERATOR}.get_tracker", "for tracker in self.trackers:"),
    "CallbackHandler.call_event": ("transformers.trainer_callback:CallbackHandler.on_log", 'self.call_event("on_log"'),
    "Trainer.training_step": (f"{TRAINER}._run_epoch", "tr_loss_step = self.training_step("),
    "Accelerator.reduce": (f"{ACCELERATOR}.reduce", '(self, tensor, reduction="sum", scale=1.0)'),
    "DPOTrainer._precompute_ref_logps": (f"{DPO}.__init__", "self._precompute_ref_logps(self.train_dataset,"),
    "DPOTrainer._total_train_tokens": (DPO, "self._total_train_tokens += "),
    "SyncRefModelCallback.sync_target_model": ("trl:SyncRefModelCallback.on_step_end", "self.sync_target_model("),
    "GRPOTrainer._metrics": (f"{GRPO}.log", "self._metrics[mode].items()", "self._metrics[mode].clear()"),
    "GRPOTrainer._logs": (f"{GRPO}.__init__", "self._logs = {", "deque(maxlen=args.generation_batch_size)"),
    "GRPOTrainer._step": (f"{GRPO}._prepare_inputs", "self._step % generate_every == 0"),
    "GRPOTrainer._buffered_inputs": (f"{GRPO}._prepare_inputs", "or self._buffered_inputs is None"),
    "GRPOTrainer._last_world_entropy": (GRPO, "self._last_world_entropy = world_entropy"),
    "SentenceTransformerTrainer._load_from_checkpoint": (
        "sentence_transformers:SentenceTransformerTrainer._load_best_model",
        "self._load_from_checkpoint(self.state.best_model_checkpoint)",
    ),
    "SentenceTransformer.save": ("sentence_transformers:SentenceTransformer.save_pretrained", "self.save("),
    "ModelCardData.run_usage_snippet": ("sentence_transformers.base.model_card:BaseModelCardData", "self.run_usage_"),
    "Dense.save": ("sentence_transformers:SentenceTransformer.save", "module.save(model_path"),
    "Dense.state_dict": ("sentence_transformers.base.modules:Dense.save_torch_weights", '"model.safetensors"'),
    "PartialState.__init__": ("accelerate:PartialState.__init__", "if not self.initialized:", 'kwargs.pop("backend"'),
    "PartialState._prepare_backend": ("accelerate:PartialState._prepare_backend", "return backend, distributed_type"),
    **{
        f"ProcessGroup.{name}": ("torch.distributed:distributed_c10d", f"pg.{name}")
        for name in ("_register_backend", "_set_default_backend", "_get_backend", "_device_types")
    },
    "DistributedSampler.__init__": ("torch.utils.data:DistributedSampler.__init__", "num_replicas = dist.get_world_"),
    "TrainingArguments.__post_init__": ("transformers:TrainingArguments.__post_init__", "if self.deepspeed:"),
    "Optimizer.__init__": ("torch.optim:Optimizer.__init__", "_step_pre_hooks = OrderedDict()"),
    "AdamW.__class__": ("torch.optim.lr_scheduler:LRScheduler", ".step = wrap_step(", '"initial_lr"'),
    "rendezvous._create_c10d_store": (
        "torch.distributed.rendezvous:_env_rendezvous_handler",
        "_create_c10d_store(master_addr, master_port, rank, world_size, timeout, use_libuv",
    ),
    **{
        name: (f"datasets:{name}", "seed", "generator")
        for name in ("Dataset.shuffle", "Dataset.train_test_split", "IterableDataset.shuffle")
    },
    "DistributedDataParallel.__init__": ("torch.nn.parallel:DistributedDataParallel.__init__", "self, module,"),
    "launch.launch_command": ("accelerate.commands.launch:main", "launch_command(args)"),
    "api.launch_agent": (
        "torch.distributed.launcher.api:elastic_launch",
        "launch_agent(self._config, self._entrypoint,",
    ),
    "Accelerator.end_training": (f"{ACCELERATOR}.end_training", "destroy_process_group()"),
    "Trainer.get_train_dataloader": (TRAINER, "self.get_train_dataloader()", "train_sampling_strategy"),
    "training_args.dist": ("transformers:TrainingArguments.main_process_first", "dist.barrier()"),
    "state.torch": ("accelerate:PartialState.wait_for_everyone", "torch.distributed.barrier("),
    "operations.torch": (
        "accelerate.utils:operations",
        *("torch.distributed.all_gather(", "torch.distributed.all_gather_object(", "torch.distributed.all_reduce("),
        *("torch.distributed.broadcast(", "torch.distributed.broadcast_object_list(", "all_gather_into_tensor"),
    ),
    "random.torch": ("accelerate.utils.random:synchronize_rng_state", "torch.distributed.broadcast(rng_state, 0)"),
    "static_tcp_rendezvous.TCPStore": (
        "torch.distributed.elastic.rendezvous.static_tcp_rendezvous:StaticTCPRendezvous.next_rendezvous",
        "= TCPStore(",
    ),
    **{
        f"{kind}.process_index": (f"accelerate.data_loader:{kind}", "self.process_index", "self.num_processes")
        for kind in ("BatchSamplerShard", "IterableDatasetShard")
    },
    "Trainer.floating_point_ops": (f"{TRAINER}._run_epoch", "self.floating_point_ops(inputs)"),
    "Trainer.get_total_train_batch_size": (f"{TRAINER}.set_initial_training_values", "_total_train_batch_size(args)"),
    "Trainer._get_train_sampler": (f"{TRAINER}.get_train_dataloader", "self._get_train_sampler"),
    "Trainer._loss_shifts_labels": (f"{TRAINER}._get_num_items_in_batch", "if self._loss_shifts_labels"),
    "GradientState._set_sync_gradients": (f"{TRAINER}._run_epoch", "_set_sync_gradients(do_sync_step)"),
    "PrinterCallback.on_log": ("transformers.trainer_callback:CallbackHandler.on_log", "logs=logs"),
    "core_model_loading._materialize_copy": (
        "transformers.core_model_loading:spawn_materialize",
        "_materialize_copy(tensor, device, dtype)",
    ),
    "PreTrainedTokenizerBase.apply_chat_template": ("trl:data_utils", ".apply_chat_template("),
    "trainer.nested_gather": (f"{TRAINER}._maybe_log_save_evaluate", "nested_gather(tr_loss"),
    "Trainer.__class__": (f"{TRAINER}.__init__", "self.create_accelerator_and_postprocess()"),
    "Trainer.__bases__": ("transformers:Seq2SeqTrainer.__init__", "super().__init__("),
    "FSDPModule.__name__": (f"{TRAINER}.compute_loss", "._get_name()"),
    "Trainer._build_accelerator_args": (TRAINER, "args = self._build_accelerator_args(", "Accelerator(**args)"),
    "Trainer._validate_args": (f"{TRAINER}._validate_args", "self.is_fsdp_enabled"),
    "Trainer._get_dataloader": (f"{TRAINER}.get_train_dataloader", "self._get_dataloader(", "is_training=True"),
    "Trainer._init_training_state": (TRAINER, "steps_trained_in_current_epoch = self._init_training_state("),
    "Trainer._load_from_checkpoint": (f"{TRAINER}._prepare_for_training", "self._load_from_checkpoint("),
    "Trainer._load_optimizer_and_scheduler": (f"{TRAINER}._prepare_for_training", "_load_optimizer_and_scheduler("),
    "Trainer._load_rng_state": (f"{TRAINER}._run_epoch", "self._load_rng_state("),
    "Trainer._run_epoch": (f"{TRAINER}._inner_training_loop", "self._run_epoch(", "epoch=epoch"),
    "Trainer._track_num_input_tokens": (f"{TRAINER}._run_epoch", "self._track_num_input_tokens(inputs)"),
    "Trainer._mixed_mesh_grad_norm": (f"{TRAINER}._clip_grad_norm", "self._mixed_mesh_grad_norm("),
    "Trainer._maybe_log_save_evaluate": (f"{TRAINER}._run_epoch", "self._maybe_log_save_evaluate(", "self._tr_loss,"),
    "Trainer._save_checkpoint": (f"{TRAINER}._maybe_log_save_evaluate", "self._save_checkpoint(model, trial)"),
    "Trainer._load_best_model": (f"{TRAINER}._finalize_training", "self._load_best_model()"),
    "Trainer._finalize_training": (f"{TRAINER}._inner_training_loop", "return self._finalize_training("),
    "Accelerator.prepare": (f"{ACCELERATOR}.prepare", "(self, *args, device_placement=None)"),
    "Accelerator.prepare_optimizer": (f"{ACCELERATOR}.prepare_optimizer", "self._optimizers.append(optimizer)"),
    "Accelerator.prepare_data_loader": (f"{ACCELERATOR}._prepare_one", "self.prepare_data_loader("),
    "Accelerator.skip_first_batches": (f"{ACCELERATOR}.skip_first_batches", "(self, dataloader, num_batches"),
    "DataLoader.__iter__": ("accelerate.data_loader:DataLoaderShard.__iter__", "self.base_dataloader.__iter__()"),
    "Accelerator.save_state": (f"{ACCELERATOR}.save_state", "(self, output_dir", "safe_serialization"),
    "Accelerator.load_state": (f"{ACCELERATOR}.load_state", "(self, input_dir", "load_kwargs"),
    "Accelerator.backward": (f"{ACCELERATOR}.backward", "loss.backward("),
    "Accelerator.clip_grad_norm_": (f"{ACCELERATOR}.clip_grad_norm_", "(self, parameters, max_norm"),
    "Accelerator.wait_for_everyone": (f"{ACCELERATOR}.wait_for_everyone", "(self)"),
    "dataclasses.__dataclass_fields__": ("dataclasses:fields", "getattr(class_or_instance, _FIELDS)"),
    "Accelerator.no_sync": (ACCELERATOR, "def no_sync(self, model)", "else self.no_sync(m)"),
    "Accelerator.get_state_dict": (f"{ACCELERATOR}.save_model", "self.get_state_dict(model)"),
    "PreTrainedModel.save_pretrained": (f"{MODEL}.save_pretrained", "save_directory:", "state_dict:"),
    "PreTrainedModel.forward": ("torch.nn:Module._call_impl", "self.forward"),
    "PreTrainedModel.generate": ("transformers:Seq2SeqTrainer.prediction_step", ".generate("),
    "PreTrainedModel._has_unfinished_sequences": (
        "transformers:GenerationMixin._sample",
        "while self._has_unfinished_sequences(this_peer_finished, synced_gpus, device=",
    ),
    "PreTrainedModel.should_save_on_this_rank": (f"{MODEL}.save_pretrained", "self.should_save_on_this_rank("),
    "Trainer.get_batch_samples": (f"{TRAINER}._run_epoch", "self.get_batch_samples(epoch_iterator, num_batches,"),
    "Trainer.evaluate": (f"{TRAINER}._evaluate", "self.evaluate("),
    "Trainer.predict": (f"{TRAINER}.predict", "self.evaluation_loop("),
    "CallbackHandler.on_prediction_step": (f"{TRAINER}.evaluation_loop", "self.callback_handler.on_prediction_step("),
    "CallbackHandler.on_evaluate": (f"{TRAINER}.evaluate", "self.callback_handler.on_evaluate("),
    "CallbackHandler.on_predict": (f"{TRAINER}.predict", "self.callback_handler.on_predict("),
    "safetensors._flatten_as_ptr": ("safetensors.torch:save_file", "_flatten_as_ptr(tensors,"),
    "autograd._engine_run_backward": ("torch.autograd:backward", "_engine_run_backward(tensors,"),
    "overrides._get_current_function_mode": ("torch.overrides:_get_current_function_mode", "stack_len - 1"),
    "torch.embedding_renorm_": ("torch.nn.functional:_no_grad_embedding_renorm_", "torch.embedding_renorm_(weight"),
    "safetensors._remove_duplicate_names": ("safetensors.torch:save_model", "_remove_duplicate_names(state_dict)"),
    "_C._is_torch_function_enabled": ("torch._dynamo.variables:torch_function", "_C._is_torch_function_enabled()"),
    "_C._functorch": ("torch._functorch.pyfunctorch:retrieve_all_functorch_interpreters", ".get_interpreter_stack()"),
    "CallbackHandler.on_save": (f"{TRAINER}._maybe_log_save_evaluate", "self.callback_handler.on_save("),
    "Trainer.prediction_step": (f"{TRAINER}.evaluation_loop", "self.prediction_step(model, inputs, prediction_loss"),
    "Accelerator.gather": (f"{TRAINER}._track_num_input_tokens", "self.accelerator.gather("),
    "GradScaler._unscale_grads_": ("torch.amp:GradScaler.unscale_", "self._unscale_grads_("),
    "FSDPParamGroup.post_backward": (f"{FSDP}._fsdp_param_group:RegisterPostBackwardFunction", ".post_backward()"),
    "Linear4bit.support_avx512bf16_for_cpu": ("bitsandbytes.nn:Linear4bit.forward", "support_avx512bf16_for_cpu"),
    **{
        f"Accelerator.{name}": (f"{ACCELERATOR}.__init__", f"self.{name} = ")
        for name in (
            *("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects"),
            *("_save_model_state_pre_hook", "_load_model_state_pre_hook"),
        )
    },
    "Accelerator._prepare_fsdp2": (f"{ACCELERATOR}._prepare_fsdp2", "(self, *args)"),
    "Accelerator._is_accelerate_prepared": (f"{ACCELERATOR}.prepare_optimizer", '"_is_accelerate_prepared"'),
    **{
        f"Trainer.{name}": (f"{TRAINER}._inner_training_loop", f"self.{name} = ")
        for name in ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
    },
    "Trainer._initial_global_step": (f"{TRAINER}._finalize_training", "global_step - self._initial_global_step"),
    "Trainer._train_batch_size": (f"{TRAINER}.__init__", "self._train_batch_size = "),
    "Trainer._get_output_dir": (f"{TRAINER}._save_checkpoint", "self._get_output_dir(trial=trial)"),
    "Trainer._save": (f"{TRAINER}._save", "(self, output_dir: str | None = None, state_dict: dict | None = None)"),
    "Trainer._get_num_items_in_batch": (f"{TRAINER}.get_batch_samples", "self._get_num_items_in_batch("),
    "TrainingArguments._n_gpu": ("transformers:TrainingArguments.n_gpu.fget", "return self._n_gpu"),
    "PreTrainedConfig._attn_implementation": ("transformers:PreTrainedConfig", "def _attn_implementation(self)"),
    "PreTrainedModel._no_split_modules": ("transformers:LlamaPreTrainedModel", '_no_split_modules = ["LlamaDecoder'),
    "FSDPModule._get_fsdp_state": ("torch.distributed.fsdp:FSDPModule.reshard", "self._get_fsdp_state()"),
    "FSDPState._fsdp_param_group": (f"{FSDP}._fsdp_state:FSDPState", "_fsdp_param_group"),
    "fsdp._fully_shard": (f"{FSDP}:fully_shard", "_init_param_group("),
    "_fully_shard._fsdp_common": (f"{FSDP}._fsdp_common:TrainingState", "IDLE = ", "PRE_BACKWARD = "),
    "_fully_shard._fsdp_param": (
        f"{FSDP}._fsdp_param_group:FSDPParamGroup.__init__",
        "FSDPParam(param, module_info, mesh_info, post_forward_mesh_info, device, shard_placement_fn, mp_policy",
    ),
    **{
        f"FSDPState.{name}": (f"{FSDP}._fsdp_state:FSDPState", f"def {name}(self")
        for name in ("_lazy_init", "_pre_forward", "_post_forward", "_reset_iter_state")
    },
    **{
        f"FSDPState.{name}": (f"{FSDP}._fsdp_state:FSDPState.init", f"self.{name} = ")
        for name in ("_pre_forward_hook_handle", "_post_forward_hook_handle", "_mp_policy")
    },
    "FSDPParamGroup.unshard": (f"{FSDP}._fsdp_param_group:FSDPParamGroup", "self.unshard(", "param_group.unshard("),
    "FSDPParamGroup._to_sharded": (f"{FSDP}._fsdp_param_group:FSDPParamGroup._to_sharded", "fsdp_param.to_sharded()"),
    "FSDPParamGroup._all_gather_result": (
        f"{FSDP}._fsdp_param_group:FSDPParamGroup.unshard",
        "if self._all_gather_result is not None:",
    ),
    **{
        f"FSDPParamGroup.{name}": (f"{FSDP}._fsdp_param_group:FSDPParamGroup.post_backward", on_2_16 if LATER else text)
        for name, text, on_2_16 in (
            ("_training_state", "self._training_state", "self._training_state"),
            ("_orig_dtype", "self._orig_dtype", "= self._get_reduce_dtype("),
            ("_reduce_dtype", "self._reduce_dtype", "= self._get_reduce_dtype("),
            ("_init_reduce_scatter_param_order", "in self.fsdp_params:", "self._take_unsharded_grads_to_reduce()"),
        )
    },
    "FSDPState._state_ctx": (f"{FSDP}._fsdp_state:FSDPState._reset_iter_state", "in self._state_ctx.all_states"),
    "FSDPParam._module_info": (f"{FSDP}._fsdp_param:FSDPParam._setattr_on_modules", "self._module_info.module"),
    "FSDPParam._setattr_on_modules": (f"{FSDP}._fsdp_param:FSDPParam.to_sharded", "self._setattr_on_modules("),
    "FSDPParam._post_load_hook_handle": (f"{FSDP}._fsdp_param:FSDPParam.__init__", "self._post_load_hook_handle = "),
    "DTensor.__class__": ("torch.distributed.tensor:DTensor.__torch_dispatch__", "type(t) is not DTensor"),
    "_C.DisableTorchFunctionSubclass": ("torch:Tensor.__torch_function__", "_C.DisableTorchFunctionSubclass()"),
    "Tensor._backward_hooks": ("torch:Tensor.register_hook", "self._backward_hooks = OrderedDict()"),
    "Tensor._post_accumulate_grad_hooks": (
        "torch:Tensor.register_post_accumulate_grad_hook",
        "RemovableHandle(self._post_accumulate_grad_hooks)",
    ),
    "_C._current_graph_task_id": (f"{FSDP}._fsdp_common:is_bw", "torch._C._current_graph_task_id() != -1"),
    "Accelerator.pad_across_processes": (f"{TRAINER}.evaluation_loop", "self.accelerator.pad_across_processes("),
    "Module._parameters": (f"{FSDP}._fsdp_param:unsafe_setattr_param", "module._parameters[param_name] = param"),
    "FSDPModule.__deepcopy__": (f"{FSDP}:fully_shard", "_unimplemented_deepcopy"),
    "distributed.barrier": ("torch.distributed:barrier", "def barrier(group:"),
    "FSDPParam.to_unsharded": (f"{FSDP}._fsdp_param_group:FSDPParamGroup._to_unsharded", "fsdp_param.to_unsharded()"),
    "FSDPParam.free_unsharded_param": (f"{FSDP}._fsdp_param:FSDPParam.to_sharded", "self.free_unsharded_param()"),
    "FSDPState._register_root_post_backward_final_callback": (
        f"{FSDP}._fsdp_state:FSDPState._pre_backward",
        "self._register_root_post_backward_final_callback()",
    ),
    "optimizer._foreach_supported_types": ("torch.optim.optimizer:_default_to_fused_or_foreach", "in _foreach_supp"),
    "_foreach_utils._foreach_supported_types": ("torch.utils._foreach_utils:_has_foreach_support", "in _foreach_supp"),
    "utils._foreach_utils": ("torch.nn.utils:clip_grad", "from torch.utils._foreach_utils import"),
    "Tensor._version": ("torch.autograd.grad_mode:_unsafe_preserve_version_counter", "._version"),
    "DTensor._local_tensor": ("torch.distributed.tensor:DTensor.to_local", "self._local_tensor"),
    "_C._is_fwd_grad_enabled": ("torch.autograd.forward_ad:_set_fwd_grad_enabled", "_is_fwd_grad_enabled()"),
    "FSDPParam._unsharded_param": (f"{FSDP}._fsdp_param:FSDPParam", "self._unsharded_param = "),
    "torch._amp_foreach_non_finite_check_and_unscale_": ("torch.amp:GradScaler._unscale_grads_", "torch._amp_foreach_"),
    "Variable._execution_engine": (f"{FSDP}._fsdp_state:FSDPState", "Variable._execution_engine.queue_callback("),
    "clip_grad._get_total_norm": ("torch.nn.utils:clip_grad_norm_", "= _get_total_norm(grads, norm_type,"),
    "utils.get_total_norm": (f"{TRAINER}._mixed_mesh_grad_norm", "from torch.nn.utils import", "get_total_norm("),
    "torch._foreach_norm": ("torch.nn.utils:clip_grad", "torch._foreach_norm(device_tensors, norm_type)"),
    "torch._foreach_mul_": ("torch.nn.utils:clip_grad", "torch._foreach_mul_(device_grads, "),
    "DTensor._spec": (f"{FSDP}._fsdp_param:FSDPParam.reset_sharded_param", "self.sharded_param._spec"),
    "FSDPParam._sharded_param_data": (f"{FSDP}._fsdp_param:FSDPParam", "sharded_param_data = self._sharded_param_data"),
    "FSDPParamGroup.finalize_backward": (f"{FSDP}._fsdp_state:FSDPState", "param_group.finalize_backward()"),
    "FSDPParamGroup.wait_for_unshard": (f"{FSDP}._fsdp_param_group:FSDPParamGroup.pre_forward", ".wait_for_unshard()"),
    "FSDPParam.all_gather_inputs": (f"{FSDP}:_fsdp_collectives", "= fsdp_param.all_gather_inputs", "offload_to_cpu"),
    "FSDPParam._sharded_local_tensor": (f"{FSDP}._fsdp_param:FSDPParam", "hasattr(self._sharded_local_tensor,"),
    "_C._storage_Use_Count": ("torch._inductor.cudagraph_trees:StorageWeakRefWrapper", "_C._storage_Use_Count("),
    "UntypedStorage._cdata": ("torch._inductor.cudagraph_trees:CUDAWarmupNode", "untyped_storage()._cdata"),
    "cuda.empty_cache": ("torch.cuda:empty_cache", "def empty_cache()"),
    "accelerator.empty_cache": ("torch.accelerator:empty_cache", "def empty_cache()"),
    "KernelInterface.__getitem__": ("triton.runtime.jit:KernelInterface.__getitem__", "self.run(grid=grid"),
    "module._global_forward_hooks": (
        "torch.nn:Module._call_impl",
        *(f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")),
    ),
    "Module._forward_hooks": (
        "torch.nn:Module._call_impl",
        *(f"self._{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")),
    ),
    "Logger.warning_once": ("transformers.utils:logging", "logging.Logger.warning_once = "),
    "utils._python_dispatch": (
        "torch.utils:_python_dispatch",
        "class TorchDispatchMode",
        "return_and_correct_aliasing",
    ),
    "Tensor._make_wrapper_subclass": ("torch.distributed:_functional_collectives", "._make_wrapper_subclass("),
    "OpOverload._schema": ("torch._ops:OpOverload", "self._schema = schema"),
    "aten._to_copy": ("torch._decomp:decompositions", "aten._to_copy"),
    **{
        f"aten.{name}": ("torch:_meta_registrations", f"aten.{name}") for name in ("_local_scalar_dense", "_grouped_mm")
    },
    "PreTrainedConfig._attn_implementation_internal": (
        "transformers:PreTrainedConfig",
        "return self._attn_implementation_internal",
    ),
    "Module._apply": ("torch.nn:Module.to", "return self._apply(convert)"),
    "utils._pytree": ("torch.utils._pytree:tree_leaves", "def tree_leaves("),
    "OptimizedModule._orig_mod": ("torch._dynamo.eval_frame:OptimizedModule.__init__", "self._orig_mod = mod"),
    "GradScaler._step_supports_amp_scaling": ("torch.amp:GradScaler.step", "_step_supports_amp_scaling", "found_inf"),
}


def test_every_row_has_a_pin():
    assert sorted(listed()) == sorted(PINS)


@pytest.mark.parametrize("name", PINS)
def test_upstream_still_uses_the_name_as_we_assume(name):
    (module, _, path), *words = PINS[name][0].partition(":"), *PINS[name][1:]
    code = import_module(module)
    for part in path.split("."):
        code = getattr(code, part)
    source = " ".join(inspect.getsource(code).split()).replace("( ", "(")
    assert [word for word in words if word not in source] == []


def test_the_trainer_overrides_only_what_exists_and_its_private_methods_in_one_place():
    ours = [kind for kind in DetonationTrainer.__mro__ if kind.__module__.startswith("hf_detonation")]
    methods = {(kind.__name__, name) for kind in ours for name, value in vars(kind).items() if callable(value)}
    assert all(hasattr(transformers.Trainer, name) for _, name in methods)
    private = {(kind, name) for kind, name in methods if is_private(name)}
    assert private == {("TrainerOverrides", name) for name in attributes("Private methods of Trainer")}


def is_private(name):
    return (
        isinstance(name, str)
        and re.fullmatch(r"_[a-z][a-z0-9_]*", name)
        and name not in ("_replace", "_asdict", "_make", "_exit", "_getframe")
    )


def nodes_of(paths):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def names_in(node):
    """The attributes that it names, by a dot, by an import or as text."""
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
        dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
        return [part for each in dotted for part in each.split(".")]
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
        return [getattr(node.args[1], "value", None)]
    return []


def test_private_names_of_other_libraries_are_listed_and_used_in_one_folder():
    everything = nodes_of(PACKAGE.rglob("*.py"))
    inside = [(path, node) for path, node in everything if "_upstream" in path.parts]
    outside = [(path, node) for path, node in everything if "_upstream" not in path.parts]
    own = {node.name for _, node in outside if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    stored = [node for _, node in outside if isinstance(getattr(node, "ctx", None), ast.Store)]
    own |= {node.id for node in stored if isinstance(node, ast.Name)}
    own |= {node.attr for node in stored if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"}

    def foreign(nodes):
        return {
            (path.name, name) for path, node in nodes for name in names_in(node) if is_private(name) and name not in own
        }

    assert foreign(outside) == set()
    assert {name for _, name in foreign(inside)} - attributes() == set()
    assert [node.attr for node in stored if getattr(node, "attr", "") in ("__class__", "__bases__", "__init__")] == []
    assert not [path for path, node in outside if "register_optimizer_step_pre_hook" in names_in(node)]


def replaced_methods():
    """By name, the methods that objects of other libraries hold in place of their class's, amid both ways to train."""
    found = set()

    def look(*owners):
        for owner in owners:
            found.update(name for name in vars(owner) if inspect.isroutine(getattr(type(owner), name, None)))

    plugin = DetonationPlugin(activation_checkpointing=True)
    accelerator, model = Accelerator(fsdp_plugin=plugin, mixed_precision="fp16"), language_model()
    optimizer = FlexDeMo(model, lr=0.1, method="diloco")
    loader = accelerator.prepare(model, optimizer, DataLoader(rows(4)))[-1]
    optimizer.step(), optimizer.finish()
    look(accelerator, accelerator.scaler, loader, loader.base_dataloader, *model.modules())

    class Look(transformers.TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            look(trainer, trainer.accelerator, trainer.model)

    args = arguments(max_steps=1, eval_strategy="steps", eval_steps=1)
    trainer = DetonationTrainer(language_model(), args, train_dataset=rows(4), eval_dataset=rows(2), callbacks=[Look()])
    trainer.train()
    return found


def test_every_method_that_we_replace_on_an_object_is_listed():
    (found,) = run(replaced_methods)
    assert {"prepare", "__iter__", "generate", "prediction_step"} <= found <= attributes("Methods that we replace")
