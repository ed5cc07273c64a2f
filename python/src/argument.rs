//! One tensor of a call: from its producer's object to the library's view, and back if it is written.

use coc_core::{Access, Role};
use coc_ops::{Context, Result, Tensor, TensorView, TensorViewMut, WeightLayout};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::exception;
use crate::strided::Strided;
use crate::torch::TorchTensor;

/// What a call takes a tensor for.
#[derive(Clone, Copy)]
pub struct Usage {
    /// The Python argument that errors name.
    pub name: &'static str,
    pub role: Role,
    pub access: Access,
}

impl Usage {
    pub fn new(name: &'static str, role: Role) -> Self {
        Self { name, role, access: role.access() }
    }
}

/// The Python objects that keep a tensor's memory alive during the call.
pub enum Source {
    Torch(TorchTensor),
    /// A NumPy array, or a capsule that is never marked as used, so that dropping it releases the tensor.
    DLPack {
        _holder: Py<PyAny>,
    },
}

/// A tensor as the library takes it.
pub enum ArgumentView<'a> {
    Read(Role, TensorView<'a>),
    Written(Role, TensorViewMut<'a>),
}

impl ArgumentView<'_> {
    pub fn as_view(&self) -> TensorView<'_> {
        match self {
            Self::Read(_, view) => *view,
            Self::Written(_, view) => view.view(),
        }
    }
}

pub struct Argument {
    pub usage: Usage,
    source: Source,
    /// The elements as the caller gave them.
    pub elements: Strided,
    /// Whether it is a weight that the library reads in place, in the other layout.
    pub is_transposed: bool,
    /// Whether its memory holds the negatives or conjugates of its values.
    is_lazy: bool,
    /// Whether the library gets a packed copy, because it cannot take the elements where they are.
    needs_packing: bool,
    /// It is valid while `source` lives. An error means that the library must make the packed copy.
    view: Result<TensorView<'static>>,
    packed: Option<Tensor>,
}

impl Argument {
    /// Makes the view. PyTorch packs its own tensors here, since it can do so without a wait for the device.
    pub fn new(py: Python<'_>, usage: Usage, mut source: Source, elements: Strided) -> PyResult<Self> {
        // SAFETY: `source` is the producer's hold on these elements, and the view is stored beside it.
        let mut view = unsafe { elements.view() };
        if view.is_err() {
            elements.check_packable().map_err(exception)?;
        }
        if usage.role == Role::Weight && elements.shape.len() != 2 {
            let fault = format!("a weight must have two dimensions, but its shape is {:?}", elements.shape);
            return Err(PyValueError::new_err(fault));
        }
        let is_lazy = matches!(&source, Source::Torch(tensor)
            if tensor.is_negated(py)? || (elements.element.is_foreign() && tensor.is_conjugated(py)?));
        let mut is_transposed = false;
        if usage.role == Role::Weight && view.is_err() && !is_lazy {
            // SAFETY: these are the same elements, which `source` holds.
            if let Ok(transposed) = unsafe { elements.transposed().view() } {
                (view, is_transposed) = (Ok(transposed), true);
            }
        }
        let needs_packing = is_lazy || view.is_err();
        // The library sees only the packed copy, so it could not refuse this.
        if needs_packing && usage.access != Access::Read && elements.may_overlap_itself() {
            let Strided { shape, strides, .. } = elements;
            let fault = format!("shape {shape:?} with strides {strides:?} overlaps itself");
            return Err(PyValueError::new_err(fault));
        }
        if let (true, Source::Torch(tensor)) = (needs_packing, &mut source) {
            // SAFETY: `pack` stores the copy in `source`.
            view = unsafe { tensor.pack(py, usage.access != Access::Write)?.view() };
        }
        Ok(Self { usage, source, elements, is_transposed, is_lazy, needs_packing, view, packed: None })
    }

    fn is_written(&self) -> bool {
        self.usage.access != Access::Read
    }

    /// Whether both are written and may share memory, where packing would hide that from the library.
    pub fn hides_overlap_with(&self, other: &Self) -> bool {
        if !(self.is_written() && other.is_written() && (self.needs_packing || other.needs_packing)) {
            return false;
        }
        let (own, others) = (self.elements.span(), other.elements.span());
        own.start < others.end && others.start < own.end
    }

    /// Whether both are the very same tensor, as two objects may be.
    pub fn is_same(&self, other: &Self) -> bool {
        self.elements == other.elements && self.is_lazy == other.is_lazy
    }

    /// The layout in which the library finds a weight that the caller sees in `layout`.
    pub fn stored_layout(&self, layout: WeightLayout) -> WeightLayout {
        match (self.is_transposed, layout) {
            (false, layout) => layout,
            (true, WeightLayout::Kn) => WeightLayout::Nk,
            (true, _) => WeightLayout::Kn,
        }
    }

    /// The view to call `context` with. If the producer could not pack the tensor, the context does so now.
    pub fn view(&mut self, context: &Context) -> Result<ArgumentView<'_>> {
        let Usage { role, access, .. } = self.usage;
        let view = if self.view.is_err() && self.elements.device == context.device() {
            // SAFETY: `source` holds the elements.
            let packed = unsafe { self.elements.pack(context, access != Access::Write)? };
            self.packed.insert(packed).view()
        } else {
            self.view.clone()?
        };
        Ok(match access {
            Access::Read => ArgumentView::Read(role, view),
            // SAFETY: the producer gave the tensor as writable, `self` is borrowed exclusively, and the
            // library refuses a written operand that overlaps another.
            Access::Write | Access::Update => ArgumentView::Written(role, unsafe { view.assume_mut() }),
        })
    }

    /// Copies a result from the context's packed tensor to the caller's.
    pub fn unpack(&self, context: &Context) -> Result<()> {
        match &self.packed {
            // SAFETY: `source` holds the elements, and the producer gave them as writable.
            Some(packed) if self.is_written() => unsafe { self.elements.unpack(context, packed) },
            _ => Ok(()),
        }
    }

    pub fn as_torch(&self) -> Option<&TorchTensor> {
        if let Source::Torch(tensor) = &self.source { Some(tensor) } else { None }
    }
}
