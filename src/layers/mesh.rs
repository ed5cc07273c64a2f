//! Ranks in named axes.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use coc_core::require;

use crate::{Context, Error, ErrorKind, Grid2d, Result};

pub(super) const MAX_AXES: usize = 8;

/// A context's ranks, arranged in named axes, with a domain along each.
///
/// Its collective calls are made by all of its ranks. Their FLOPs count in the context that it was
/// made from, and a failure in one closes that context and all the axes' domains. Clones share everything.
#[derive(Clone)]
pub struct Mesh {
    ctx: Context,
    pub(super) axes: Arc<Axes>,
    /// The domains made so far, by the set of axes that they span, as bits.
    domains: Arc<Mutex<FxHashMap<u8, Context>>>,
}

/// The arrangement, as one rank sees it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Axes {
    pub names: Vec<String>,
    pub sizes: Vec<usize>,
    /// The context's rank at each position, in row-major order.
    pub ranks: Vec<usize>,
    pub coordinate: Vec<usize>,
}

impl Axes {
    fn new(ctx: &Context, axes: &[(&str, usize)], ranks: &[usize]) -> Result<Self> {
        require!(
            (1..=MAX_AXES).contains(&axes.len()),
            "a mesh has 1 to {MAX_AXES} axes, not {}",
            axes.len()
        )?;
        let (names, sizes): (Vec<_>, Vec<_>) =
            axes.iter().map(|&(name, size)| (name.to_owned(), size)).unzip();
        if let Some(twice) = (1..names.len()).find(|&axis| names[..axis].contains(&names[axis])) {
            return Err(Error::invalid(format!("two axes are called {:?}", names[twice])));
        }
        let size = ctx.size();
        require!(
            sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)) == Some(size),
            "the sizes of {axes:?} must multiply to the {size} ranks"
        )?;
        let is_order = ranks.len() == size && (0..size).all(|rank| ranks.contains(&rank));
        let position = ranks.iter().position(|&rank| rank == ctx.rank()).filter(|_| is_order);
        let position = position
            .ok_or_else(|| Error::invalid(format!("{ranks:?} must name each of the {size} ranks once")))?;
        let coordinate = coordinate_at(&sizes, position)[..sizes.len()].to_vec();
        Ok(Self { names, sizes, ranks: ranks.to_vec(), coordinate })
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        let axis = self.names.iter().position(|other| other == name);
        axis.ok_or_else(|| Error::invalid(format!("the mesh has no axis {name:?}, only {:?}", self.names)))
    }
}

pub(super) fn coordinate_at(sizes: &[usize], mut position: usize) -> [usize; MAX_AXES] {
    let mut coordinate = [0; MAX_AXES];
    for (axis, size) in sizes.iter().enumerate().rev() {
        (coordinate[axis], position) = (position % size, position / size);
    }
    coordinate
}

impl Mesh {
    /// Collective: arranges the ranks in up to 8 `axes`, each a name and a size. Adjacent ranks lie along
    /// the last.
    pub fn new(ctx: &Context, axes: &[(&str, usize)]) -> Result<Self> {
        Self::with_ranks(ctx, axes, &Vec::from_iter(0..ctx.size()))
    }

    /// The same, with `ranks` naming the rank at each position in row-major order.
    pub fn with_ranks(ctx: &Context, axes: &[(&str, usize)], ranks: &[usize]) -> Result<Self> {
        let description = format_args!("with axes {axes:?} and ranks {ranks:?}");
        let axes = Arc::new(ctx.sync_layer("mesh", description, Axes::new(ctx, axes, ranks))?);
        let mesh = Self { ctx: ctx.clone(), axes, domains: Arc::default() };
        (0..mesh.shape().len()).try_for_each(|axis| mesh.spanning(1 << axis).map(drop))?;
        Ok(mesh)
    }

    /// The same mesh, with its calls made through `handle`: another handle on its context, from
    /// [`Context::on_stream`] or [`Context::unfused`].
    pub fn through(&self, handle: &Context) -> Result<Self> {
        require!(
            handle.is_same(&self.ctx),
            "the handle is not one on the context that the mesh was made from"
        )?;
        Ok(Self { ctx: handle.clone(), ..self.clone() })
    }

    /// The context of all its ranks.
    pub fn context(&self) -> &Context {
        &self.ctx
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.axes.sizes
    }

    /// This rank's position on each axis.
    pub fn coordinate(&self) -> &[usize] {
        &self.axes.coordinate
    }

    /// The domain of the ranks that differ from this one only on `axis`. A rank's number there is its
    /// position on that axis. It does not communicate.
    pub fn along(&self, axis: &str) -> Result<Context> {
        self.spanning(1 << self.axes.find(axis)?)
    }

    /// Collective: the domain and the grid on which [`Context::all_gather_matmul_reduce_scatter`] gathers
    /// along one axis, and sums and scatters along another.
    pub fn grid(&self, gather: &str, scatter: &str) -> Result<(Context, Grid2d)> {
        let find = || match (self.axes.find(gather)?, self.axes.find(scatter)?) {
            (first, second) if first == second => Err(Error::invalid(format!("both axes are {gather:?}"))),
            axes => Ok(axes),
        };
        let description = format_args!("on {gather:?} and {scatter:?}");
        self.collective("grid", description, find(), |(gather, scatter)| self.grid_on(gather, scatter))
    }

    /// Waits until the work queued on all its domains has ended, as [`Context::synchronize`] does for one.
    pub fn synchronize(&self) -> Result<()> {
        let domains = Vec::from_iter(self.domains.lock().values().cloned());
        let ended = domains.iter().chain([&self.ctx]).try_for_each(Context::synchronize);
        ended.inspect_err(|error| self.close(error))
    }

    pub(super) fn grid_on(&self, gather: usize, scatter: usize) -> Result<(Context, Grid2d)> {
        let grid = Grid2d::new(self.shape()[gather], self.shape()[scatter], gather > scatter);
        Ok((self.spanning(1 << gather | 1 << scatter)?, grid))
    }

    /// The domain across the axes whose bits are set, in mesh order. The first request is collective.
    pub(super) fn spanning(&self, axes: u8) -> Result<Context> {
        if let Some(domain) = self.domains.lock().get(&axes) {
            return Ok(domain.with_stream_of(&self.ctx));
        }
        let (mut color, mut key, mut size) = (0, 0, 1);
        for (axis, (&extent, &at)) in self.shape().iter().zip(self.coordinate()).enumerate() {
            match axes >> axis & 1 {
                1 => (key, size) = (key * extent + at, size * extent),
                _ => color = color * extent + at,
            }
        }
        let is_all = size == self.ctx.size() && self.axes.ranks.is_sorted();
        let domain = if is_all { self.ctx.clone() } else { self.ctx.split_for_layers(color, key)? };
        self.domains.lock().insert(axes, domain.clone());
        Ok(domain.with_stream_of(&self.ctx))
    }

    /// Compares the call among the mesh's ranks, and then runs `steps` with what this rank has `prepared`.
    pub(super) fn collective<P, T>(
        &self,
        layer: &str,
        description: impl fmt::Display,
        prepared: Result<P>,
        steps: impl FnOnce(P) -> Result<T>,
    ) -> Result<T> {
        let prepared = self.ctx.sync_layer(layer, description, prepared).inspect_err(|error| {
            if self.ctx.is_closed() {
                self.close(error);
            }
        })?;
        steps(prepared).inspect_err(|error| {
            if error.kind() != ErrorKind::Unsupported {
                self.close(error);
            }
        })
    }

    /// Closes every domain: peers may be waiting on any axis, and no later call may pair with theirs.
    fn close(&self, cause: &Error) {
        let reason = cause.to_string();
        self.domains.lock().values().chain([&self.ctx]).for_each(|domain| domain.abort(&reason));
        self.ctx.note_returned(cause);
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mesh({:?} of {:?}, at {:?})", self.axes.names, self.shape(), self.coordinate())
    }
}
