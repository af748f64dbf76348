//! The hints that send one kind of call to a backend.

use oxcl_core::settings::{self, Ctran, Setting, Spec};
use oxcl_core::{Backend, CallKind};

use crate::{Policy, Query};

fn own_hint(kind: CallKind) -> &'static Setting<Option<Backend>> {
    match kind {
        CallKind::Broadcast => &settings::BROADCAST_BACKEND,
        CallKind::Reduce => &settings::REDUCE_BACKEND,
        CallKind::AllGather => &settings::ALL_GATHER_BACKEND,
        CallKind::ReduceScatter => &settings::REDUCE_SCATTER_BACKEND,
        CallKind::AllToAll => &settings::ALL_TO_ALL_BACKEND,
        CallKind::Gather => &settings::GATHER_BACKEND,
        CallKind::Scatter => &settings::SCATTER_BACKEND,
        CallKind::Barrier => &settings::BARRIER_BACKEND,
        CallKind::Send | CallKind::Recv => &settings::SEND_RECV_BACKEND,
        _ => &settings::ALL_REDUCE_BACKEND,
    }
}

/// NCCLX's hint for this call, if it has one.
pub(crate) fn ctran_hint(query: &Query) -> Option<&'static Setting<Option<Ctran>>> {
    match query.kind {
        CallKind::AllReduce => Some(&settings::ALL_REDUCE_CTRAN),
        CallKind::AllGather => Some(&settings::ALL_GATHER_CTRAN),
        CallKind::AllToAll if query.pairwise => Some(&settings::ALL_TO_ALL_V_CTRAN),
        CallKind::Send | CallKind::Recv => Some(&settings::SEND_RECV_CTRAN),
        _ => None,
    }
}

/// NCCL takes no host buffers. A barrier has none.
fn suits(backend: Backend, query: &Query) -> bool {
    backend != Backend::Nccl || query.device || query.kind == CallKind::Barrier
}

impl Policy {
    /// The backend that a hint sends this call to, and that hint. It is never `nccl` for host buffers.
    pub fn hinted_backend(&self, query: &Query) -> Option<(Backend, &'static Spec)> {
        let (config, own) = (&self.config, own_hint(query.kind));
        if let Some(backend) = config.get(own).filter(|&backend| suits(backend, query)) {
            return Some((backend, &own.spec));
        }
        match ctran_hint(query).and_then(|hint| Some((config.get(hint)?, hint))) {
            Some((Ctran::No, _)) => None,
            Some((Ctran::Yes(_), hint)) => Some((Backend::Native, &hint.spec)),
            None => config.get(&settings::USE_CTRAN).then_some((Backend::Native, &settings::USE_CTRAN.spec)),
        }
    }

    /// The backend of a call that names none itself, and why. `None` depends on the ranks' GPUs.
    pub(crate) fn backend(&self, query: &Query, needs_native: bool) -> (Option<Backend>, String) {
        let set = self.config.get(&settings::BACKEND).map(|backend| (backend, &settings::BACKEND.spec));
        let (backend, why) = match self.hinted_backend(query).or(set) {
            Some((backend, _)) if !suits(backend, query) => {
                (Some(Backend::Native), "nccl takes no host buffers")
            }
            Some((backend, spec)) => return (Some(backend), self.config.describe(spec)),
            None if !query.device => (Some(Backend::Native), "the default for host buffers"),
            None if needs_native => (Some(Backend::Native), "only native can follow the choices below"),
            None if query.ranks == 1 => (Some(Backend::Native), "the default for one rank"),
            None => (None, "nccl if every rank has it and a GPU of its own, otherwise native"),
        };
        (backend, why.to_owned())
    }
}
