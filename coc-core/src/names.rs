//! Enums whose values have the same names in the library, the command and files.

/// "a, b or c", if the `conjunction` is "or". Lists of a named enum's values come from its `ALL`.
pub fn name_all(items: impl IntoIterator<Item: ToString>, conjunction: &str) -> String {
    let names = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    match &names[..] {
        [others @ .., last] if !others.is_empty() => format!("{} {conjunction} {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// Declares a public enum with `ALL`, `name`, `Display` and a `FromStr` that ignores letter case.
///
/// The enum is `#[non_exhaustive]`, which would force a wildcard arm on every other crate. `exhaustive as Name`
/// also declares a twin that is not. Match on `value.exhaustive()`, and a new variant is a compile error.
#[macro_export]
#[doc(hidden)]
macro_rules! named_enum {
    (
        $(#[$meta:meta])*
        pub enum $type:ident ($what:literal, exhaustive as $twin:ident) {
            $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)+
        }
    ) => {
        $crate::named_enum! { $(#[$meta])* pub enum $type ($what) { $($(#[$variant_meta])* $variant = $name,)+ } }

        #[doc = concat!("[`", stringify!($type), "`] for matches without a wildcard arm.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum $twin {
            $($variant,)+
        }

        impl $type {
            #[doc(hidden)]
            pub const fn exhaustive(self) -> $twin {
                match self {
                    $(Self::$variant => $twin::$variant,)+
                }
            }
        }
    };
    (
        $(#[$meta:meta])*
        pub enum $type:ident ($what:literal) {
            $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_meta])* #[serde(rename = $name)] $variant,)+
        }

        impl $type {
            /// Every value, in the order of declaration.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// The name that `Display` prints and `FromStr` reads.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }

        impl ::std::fmt::Display for $type {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl ::std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                let found = Self::ALL.iter().find(|v| v.name().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| {
                    let known = [$($name),+].join(", ");
                    $crate::Error::invalid(format!("unknown {} {text:?}: expected one of {known}", $what))
                })
            }
        }
    };
}
