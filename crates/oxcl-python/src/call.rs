//! A call as the package spells it, turned into the library's [`Call`].

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use oxcl::{Algorithm, Backend, Call, Parts, Protocol, ReduceOp, Result, UnknownName};
use pyo3::prelude::*;

use crate::error::{OrRaise, invalid};
use crate::gil;
use crate::region::{Held, Region};

pub fn seconds(value: f64) -> Result<Duration> {
    match Duration::try_from_secs_f64(value) {
        Err(_) if value > 0.0 => Ok(Duration::MAX),
        other => other.map_err(|_| invalid(format!("a timeout of {value} seconds makes no sense"))),
    }
}

pub fn named<T: FromStr<Err = UnknownName>>(what: &str, name: &str) -> Result<T> {
    name.parse().map_err(|error| invalid(format!("unknown {what} {name:?}: {error}")))
}

/// What one call chooses differently from its communicator.
#[pyclass(frozen, module = "oxcl._native")]
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub timeout: Option<Duration>,
    pub backend: Option<Backend>,
    pub algorithm: Option<Algorithm>,
    protocol: Option<Protocol>,
    channels: Option<usize>,
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (*, timeout=None, backend=None, algorithm=None, protocol=None, channels=None))]
    fn new(
        py: Python<'_>,
        timeout: Option<f64>,
        backend: Option<&str>,
        algorithm: Option<&str>,
        protocol: Option<&str>,
        channels: Option<usize>,
    ) -> PyResult<Self> {
        Ok(Self {
            timeout: timeout.map(seconds).transpose().or_raise(py)?,
            backend: backend.map(|name| named("backend", name)).transpose().or_raise(py)?,
            algorithm: algorithm.map(|name| named("algorithm", name)).transpose().or_raise(py)?,
            protocol: protocol.map(|name| named("protocol", name)).transpose().or_raise(py)?,
            channels,
        })
    }
}

/// Applies `set` if there is a value.
#[inline]
pub fn with<C, T>(call: C, value: Option<T>, set: fn(C, T) -> C) -> C {
    match value {
        Some(value) => set(call, value),
        None => call,
    }
}

impl Options {
    #[inline]
    pub fn apply<B>(&self, call: Call<B>) -> Call<B> {
        let call = with(call.interrupt(gil::interrupted), self.timeout, Call::timeout);
        let call = with(with(call, self.backend, Call::backend), self.algorithm, Call::algorithm);
        with(with(call, self.protocol, Call::protocol), self.channels, Call::channels)
    }
}

/// The arguments of `Communicator.run` and `Communicator.start`.
pub struct Arguments<'a, 'py> {
    pub kind: &'a str,
    pub input: Option<&'a Bound<'py, PyAny>>,
    pub output: Option<&'a Bound<'py, PyAny>>,
    /// An op's name, or the factor of a pre-multiplied sum.
    pub op: Option<&'a Bound<'py, PyAny>>,
    /// The root or the peer.
    pub rank: Option<i64>,
    pub tag: i64,
    pub options: Options,
}

/// A call of any shape.
pub enum AnyCall {
    Barrier(Call<()>),
    One(Call<Held>),
    Two(Call<(Held, Held)>),
}

impl Arguments<'_, '_> {
    /// The call, and whether it is likely to be brief. With `keep`, it holds the owners of its memory.
    #[inline]
    pub fn call(&self, py: Python<'_>, keep: bool, receives: &Arc<()>) -> PyResult<(AnyCall, bool)> {
        let (input, output) =
            (self.input.map(Region::new).transpose()?, self.output.map(Region::new).transpose()?);
        let (input, output) = match (input, output) {
            (None, None) => return Ok((AnyCall::Barrier(self.options.apply(Call::barrier())), true)),
            (Some(data), None) | (None, Some(data)) => (data, None),
            (Some(input), Some(output)) => (input, Some(output)),
        };
        let op = self.op.map_or(Ok(ReduceOp::Sum), |op| input.element().named_op(op))?;
        let brief = input.is_small() && output.as_ref().is_none_or(Region::is_small);
        let call = match output {
            None if input.parts.is_some() => {
                Err(invalid(format!("{} takes one array, not a list", self.kind)))
            }
            None => self.in_place(input.buffer(keep), op, receives),
            Some(output) => {
                input.check_alike(&output)?;
                self.apart((input.buffer(keep), input.parts), (output.buffer(keep), output.parts), op)
            }
        };
        Ok((call.or_raise(py)?, brief))
    }

    fn rank(&self) -> Result<usize> {
        let rank = self.rank.ok_or_else(|| invalid(format!("{} needs a rank", self.kind)))?;
        usize::try_from(rank).map_err(|_| invalid(format!("rank {rank} is out of range")))
    }

    fn tag(&self) -> Result<u32> {
        u32::try_from(self.tag)
            .map_err(|_| invalid(format!("tag {} is not from 0 to {}", self.tag, u32::MAX)))
    }

    #[inline]
    fn in_place(&self, data: Held, op: ReduceOp, receives: &Arc<()>) -> Result<AnyCall> {
        let call = match self.kind {
            "all_reduce" => Call::all_reduce(data, op),
            "reduce" => Call::reduce(data, op, self.rank()?),
            "broadcast" => Call::broadcast(data, self.rank()?),
            "send" => Call::send(data, self.rank()?, self.tag()?),
            "recv" if self.rank.is_none() => Call::recv_any(data.counted(receives), self.tag()?),
            "recv" => Call::recv(data.counted(receives), self.rank()?, self.tag()?),
            kind => return Err(invalid(format!("{kind} needs an input and an output"))),
        };
        Ok(AnyCall::One(self.options.apply(call)))
    }

    #[inline]
    fn apart(
        &self,
        (input, sent): (Held, Option<Parts>),
        (output, received): (Held, Option<Parts>),
        op: ReduceOp,
    ) -> Result<AnyCall> {
        let call = match (self.kind, sent, received) {
            ("all_reduce", None, None) => Call::all_reduce_into(input, output, op),
            ("reduce", None, None) => Call::reduce_into(input, output, op, self.rank()?),
            ("all_gather", None, None) => Call::all_gather(input, output),
            ("all_gather", None, Some(parts)) => Call::all_gather_v(input, output, parts),
            ("reduce_scatter", None, None) => Call::reduce_scatter(input, output, op),
            ("reduce_scatter", Some(parts), None) => Call::reduce_scatter_v(input, parts, output, op),
            ("all_to_all", None, None) => Call::all_to_all(input, output),
            ("all_to_all", Some(sent), Some(received)) => Call::all_to_all_v(input, sent, output, received),
            ("gather", None, None) => Call::gather(input, output, self.rank()?),
            ("gather", None, Some(parts)) => Call::gather_v(input, output, parts, self.rank()?),
            ("scatter", None, None) => Call::scatter(input, output, self.rank()?),
            ("scatter", Some(parts), None) => Call::scatter_v(input, parts, output, self.rank()?),
            (kind, ..) => return Err(invalid(format!("{kind} cannot take a list of parts there"))),
        };
        Ok(AnyCall::Two(self.options.apply(call)))
    }
}
