//! One tensor of a call: from its producer's object to the library's view, and back if it is written.

use coc_core::Options;
use coc_core::{Access, Role};
use coc_ops::{Context, DType, Result, Tensor, TensorView, TensorViewMut, WeightLayout};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dtypes::Element;
use crate::errors::exception;
use crate::prepared::PreparedWeight;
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
    /// With the tensors that would get a gradient through it. Queued work keeps its memory alive.
    Prepared {
        _holder: Py<PreparedWeight>,
        tracked: Vec<Py<PyAny>>,
    },
}

impl Source {
    /// What its producer calls `element`.
    pub fn name_of(&self, element: &Element) -> String {
        format!("{}{}", if matches!(self, Self::Torch(_)) { "torch." } else { "" }, element.name())
    }
}

/// A tensor as the library takes it.
pub enum ArgumentView<'a> {
    Read(Role, TensorView<'a>),
    Written(Role, TensorViewMut<'a>),
}

impl<'a> ArgumentView<'a> {
    pub fn into_view(self) -> TensorView<'a> {
        match self {
            Self::Read(_, view) => view,
            Self::Written(_, view) => view.into_view(),
        }
    }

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
    /// The elements as the caller gave them. Of a prepared weight it tells only the device.
    pub elements: Strided,
    /// Whether it is a weight that the library reads in place, in the other layout.
    pub is_transposed: bool,
    /// How a prepared weight is stored.
    pub packed_as: Option<Options>,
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
        Ok(Self {
            usage,
            source,
            elements,
            is_transposed,
            packed_as: None,
            is_lazy,
            needs_packing,
            view,
            packed: None,
        })
    }

    pub fn prepared(usage: Usage, weight: &Bound<'_, PreparedWeight>) -> PyResult<Self> {
        // SAFETY: `source` holds the weight, which never changes, and the view is stored beside it.
        let held: &'static PreparedWeight = unsafe { &*std::ptr::from_ref(weight.get()) };
        let (view, element) = (held.linear().weight(), Element::native(DType::U8));
        let options = held.linear().options();
        Ok(Self {
            usage,
            source: Source::Prepared {
                _holder: weight.clone().unbind(),
                tracked: held.tracked(weight.py())?,
            },
            elements: Strided { device: view.device(), address: 0, element, shape: vec![], strides: vec![] },
            is_transposed: false,
            packed_as: Some(options),
            is_lazy: false,
            needs_packing: false,
            view: Ok(view),
            packed: None,
        })
    }

    /// Whether it needs a packed copy that its producer has not made.
    pub fn awaits_packing(&self) -> bool {
        self.view.is_err()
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
    #[inline]
    pub fn view(&mut self, context: &Context) -> Result<ArgumentView<'_>> {
        let Usage { role, access, .. } = self.usage;
        let view = if self.awaits_packing() && self.elements.device == context.device() {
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
    #[inline]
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

    /// DLPack has no way to tell a producer when its memory is free again, or its output ready.
    pub fn is_unordered(&self) -> bool {
        matches!(self.source, Source::DLPack { .. })
    }

    /// For when the device may still touch the tensor. A producer that cannot know must never get it back.
    pub fn abandon(self) {
        if self.is_unordered() {
            std::mem::forget(self);
        }
    }

    /// The tensors behind it that autograd follows.
    pub fn tracked(&self) -> &[Py<PyAny>] {
        match &self.source {
            Source::Torch(tensor) => tensor.tracked().map_or(&[], std::slice::from_ref),
            Source::DLPack { .. } => &[],
            Source::Prepared { tracked, .. } => tracked,
        }
    }
}
