//! One tree of accounts for each device.
//!
//! Every account is in the CPU's tree, and is known by its index there. It gets a *twin* in a GPU's
//! tree when that GPU first charges it, so a program that uses none pays nothing for them.

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::device::{Device, Limits};
use super::totals::Pass;
use super::tree::{Index, ROOT, Tree, UNLIMITED};

pub(super) struct Forest {
    pub(super) cpu: Tree,
    gpus: Vec<Tree>,
    /// For the accounts that have a twin, or a limit for one.
    twins: FxHashMap<Index, Twins>,
}

#[derive(Default)]
struct Twins {
    limits: Limits,
    places: Vec<(Device, Index)>,
}

impl Forest {
    pub(super) const fn new() -> Self {
        Self { cpu: Tree::new(), gpus: Vec::new(), twins: FxHashMap::with_hasher(FxBuildHasher) }
    }

    #[inline]
    pub(super) fn open(&mut self, parent: Index, limits: &Limits, pass: Option<Pass>) -> Index {
        let account = self.cpu.open(parent, limits.on(Device::CPU).unwrap_or(UNLIMITED), pass);
        if limits.covers_cuda() {
            self.twins.insert(account, Twins { limits: limits.clone(), places: Vec::new() });
        }
        account
    }

    #[inline]
    pub(super) fn close(&mut self, account: Index) {
        self.cpu.close(account);
        if !self.twins.is_empty() {
            self.close_twins(account);
        }
    }

    #[inline]
    pub(super) fn drop_handle(&mut self, account: Index) {
        if !self.twins.is_empty() && self.cpu.has_one_handle(account) {
            self.forget_twins(account);
        }
        self.cpu.drop_handle(account);
    }

    #[inline]
    pub(super) fn tree(&mut self, device: Device) -> &mut Tree {
        match device.cuda_index() {
            None => &mut self.cpu,
            Some(gpu) => &mut self.gpus[gpu],
        }
    }

    /// An account's index in a device's tree, if it is there.
    #[inline]
    pub(super) fn find(&self, account: Index, device: Device) -> Option<Index> {
        if device == Device::CPU {
            return Some(account);
        }
        self.twins.get(&account)?.places.iter().find(|it| it.0 == device).map(|it| it.1)
    }

    #[inline]
    pub(super) fn find_or_add(&mut self, account: Index, device: Device) -> Index {
        self.find(account, device).unwrap_or_else(|| self.add_twins(account, device))
    }

    /// The reverse of [`Self::find`], for an account that has a handle.
    #[cold]
    pub(super) fn account_at(&self, index: Index, device: Device) -> Index {
        let has_it = |(_, twins): &(_, &Twins)| twins.places.contains(&(device, index));
        self.twins.iter().find(has_it).map_or(index, |(&account, _)| account)
    }

    /// The GPUs that have charged it, or an account inside it.
    pub(super) fn gpus_of(&self, account: Index) -> impl Iterator<Item = Device> {
        self.twins.get(&account).into_iter().flat_map(|it| &it.places).map(|it| it.0)
    }

    /// Adds the twins of its ancestors too, outermost first.
    #[cold]
    fn add_twins(&mut self, mut account: Index, device: Device) -> Index {
        let trees = device.cuda_index().map_or(0, |gpu| gpu + 1).max(self.gpus.len());
        self.gpus.resize_with(trees, Tree::new);
        let mut missing = Vec::new();
        while account != ROOT && self.find(account, device).is_none() {
            missing.push(account);
            account = self.cpu.skip_forgotten_ancestors(account);
        }
        let mut twin = self.find(account, device).unwrap_or(ROOT);
        for account in missing.into_iter().rev() {
            let limit = self.twins.entry(account).or_default().limits.on(device);
            let (pass, is_closed) = (self.cpu.pass(account), self.cpu.is_closed(account));
            twin = self.tree(device).open(twin, limit.unwrap_or(UNLIMITED), pass);
            if is_closed {
                self.tree(device).close(twin);
            }
            self.twins.entry(account).or_default().places.push((device, twin));
        }
        twin
    }

    #[cold]
    fn close_twins(&mut self, account: Index) {
        for &(device, twin) in self.twins.get(&account).into_iter().flat_map(|it| &it.places) {
            device.cuda_index().inspect(|&gpu| self.gpus[gpu].close(twin));
        }
    }

    #[cold]
    fn forget_twins(&mut self, account: Index) {
        for (device, twin) in self.twins.remove(&account).unwrap_or_default().places {
            self.tree(device).drop_handle(twin);
        }
    }
}
