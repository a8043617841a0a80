"""How long and how fast a run of ``fit`` trains."""

from mmengine.config import Config

from ..config_tree import all_dicts, image_steps, innermost, type_name

_RETROFIT_STEPS = (100, 300)  # a third of a short schedule's steps, within these


def use_retrofit_schedule(cfg: Config) -> None:
    """A short run on images as the detector sees them at test time, and mirrored."""
    load, *steps, _ = image_steps(cfg.test_dataloader)
    pipeline = [load, dict(type='LoadAnnotations'), dict(type='RandomFlip', prob=0.5), *steps]
    pipeline.append(dict(type='PackDetInputs'))
    cfg.train_dataloader = dict(
        batch_size=2,
        num_workers=0,
        sampler=dict(type='InfiniteSampler', shuffle=True),
        dataset=dict(innermost(cfg.train_dataloader.dataset), pipeline=pipeline),
    )
    fewest, most = _RETROFIT_STEPS
    count = min(max(cfg.train_cfg.get('max_iters', 3 * most) // 3, fewest), most)
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=count)
    cfg.optim_wrapper = dict(optimizer=dict(type='AdamW', lr=5e-3, weight_decay=0.05))
    cfg.param_scheduler = [dict(type='CosineAnnealingLR', eta_min_ratio=0.01, by_epoch=False)]
    cfg.log_processor = dict(by_epoch=False)
    # An average of equal weights is not equal to them bit for bit, and a schedule's hooks are moot.
    cfg.custom_hooks, cfg.auto_scale_lr = [], None


def skip_pretrained(cfg: Config) -> None:
    """For a start from a checkpoint, which has all the weights."""
    for node in all_dicts(cfg.model):
        if isinstance(node.get('init_cfg'), dict) and type_name(node.init_cfg) == 'Pretrained':
            node.init_cfg = None


def set_iterations(cfg: Config, iterations: int) -> None:
    """Stretch the learning rate's schedule over this many steps."""
    by_epoch, schedulers = (
        'max_epochs' in cfg.train_cfg,
        list(all_dicts(cfg.get('param_scheduler'))),
    )
    if by_epoch or any({'milestones', 'T_max'} & set(scheduler) for scheduler in schedulers):
        warm_up = dict(type='LinearLR', start_factor=1e-3, end=min(500, max(iterations // 10, 2)))
        cosine = dict(type='CosineAnnealingLR', eta_min_ratio=0.01)
        cfg.param_scheduler = [dict(part, by_epoch=False) for part in (warm_up, cosine)]
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=iterations, val_interval=iterations)
    if by_epoch or type_name(cfg.train_dataloader.sampler) == 'DefaultSampler':  # these run out
        cfg.train_dataloader.sampler = dict(type='InfiniteSampler', shuffle=True)
    cfg.log_processor = dict(cfg.get('log_processor') or {}, by_epoch=False)


def set_learning_rate(cfg: Config, lr: float) -> None:
    """The peak, as given: a floor of the schedule goes along, and no batch size scales it."""
    for scheduler in all_dicts(cfg.get('param_scheduler')):
        if scheduler.get('eta_min'):
            scheduler.eta_min *= lr / cfg.optim_wrapper.optimizer.lr
    cfg.optim_wrapper.optimizer.lr, cfg.auto_scale_lr = lr, None
