//! Parses a crate's source, and resolves each path in it to the module that defines the item.
//!
//! This approximates the compiler's name resolution. A `use` inside a function applies to its whole
//! module, and an item that a macro defines belongs to the last module that its path names.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, Stmt, UseTree, Visibility};

/// The segments of a path. The crate's root is the empty path.
pub type Path = Vec<String>;

/// Reads a file, given its path below `src/`.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Re-exports that refer to each other are followed this far.
const MAX_DEPTH: usize = 12;

/// One module's use of an item, or of a whole module.
pub struct Import {
    pub file: String,
    pub from: Path,
    pub to: Definition,
}

#[derive(Clone)]
pub struct Definition {
    pub module: Path,
    /// `None` for the module itself.
    pub item: Option<String>,
}

impl Definition {
    pub fn path(&self) -> Path {
        self.module.iter().chain(&self.item).cloned().collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mention {
    Use,
    ReExport,
    Inline,
}

#[derive(Default)]
struct Module {
    file: String,
    items: BTreeSet<String>,
    aliases: BTreeMap<String, Path>,
    globs: Vec<Path>,
    mentions: BTreeSet<(Mention, Path)>,
}

/// All modules of a crate, without their `#[cfg(test)]` code.
#[derive(Default)]
pub struct Tree(BTreeMap<Path, Module>);

impl Tree {
    pub fn parse(read: ReadFile<'_>) -> Self {
        let mut tree = Self::default();
        tree.add_file(Path::new(), read);
        tree
    }

    pub fn top_level_modules(&self) -> impl Iterator<Item = &str> {
        (self.0.keys().filter(|path| path.len() == 1)).map(|path| path[0].as_str())
    }

    pub fn imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (from, module) in &self.0 {
            for (mention, path) in &module.mentions {
                let Some(to) = self.resolve(from, path, 0) else {
                    continue;
                };
                let is_import = match mention {
                    Mention::Use => true,
                    Mention::ReExport => !to.module.starts_with(from),
                    // An expression that is only a module's name is a variable.
                    Mention::Inline => to.item.is_some(),
                };
                if is_import {
                    let (file, from) = (module.file.clone(), from.clone());
                    imports.push(Import { file, from, to });
                }
            }
        }
        imports
    }

    fn add_file(&mut self, path: Path, read: ReadFile<'_>) {
        let names = match path.join("/") {
            stem if stem.is_empty() => vec!["lib.rs".to_owned()],
            stem => vec![format!("{stem}.rs"), format!("{stem}/mod.rs")],
        };
        let found = (names.iter()).find_map(|name| Some((name, read(name)?)));
        let (name, text) = found.unwrap_or_else(|| panic!("none of {names:?} exists"));
        let file = syn::parse_file(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        self.add_module(path, format!("src/{name}"), &file.items, read);
    }

    fn add_module(&mut self, path: Path, file: String, items: &[Item], read: ReadFile<'_>) {
        let mut collector = Collector::default();
        items.iter().for_each(|item| collector.visit_item(item));
        for child in collector.children {
            let path = [&path[..], &[child.ident.to_string()]].concat();
            match child.content {
                Some((_, items)) => self.add_module(path, file.clone(), &items, read),
                None => self.add_file(path, read),
            }
        }
        collector.module.file = file;
        self.0.insert(path, collector.module);
    }

    /// `None` for what is outside the crate, and for variables.
    fn resolve(&self, scope: &Path, path: &[String], depth: usize) -> Option<Definition> {
        let mut module = scope.clone();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ => match self.look_up(&module, name, index + 1 == path.len(), depth) {
                    Some(Some(found)) if found.item.is_none() => module = found.module,
                    Some(found) => return found,
                    None if index == 0 => return None,
                    None => {
                        let item = Some(name.clone());
                        return Some(Definition { module, item });
                    }
                },
            }
        }
        Some(Definition { module, item: None })
    }

    /// `None` if the module has no such name, and `Some(None)` if the name is another crate's.
    fn look_up(
        &self,
        scope: &Path,
        name: &str,
        is_last: bool,
        depth: usize,
    ) -> Option<Option<Definition>> {
        let module = self.0.get(scope).filter(|_| depth < MAX_DEPTH)?;
        let child = [&scope[..], &[name.to_owned()]].concat();
        let alias = module.aliases.get(name);
        // A function may share its name with a module, and can only be a path's last segment.
        let is_function = is_last && (module.items.contains(name) || alias.is_some());
        let defined = |module, item| Some(Some(Definition { module, item }));
        if self.0.contains_key(&child) && !is_function {
            defined(child, None)
        } else if module.items.contains(name) {
            defined(scope.clone(), Some(name.to_owned()))
        } else if let Some(alias) = alias {
            Some(self.resolve(scope, alias, depth + 1))
        } else {
            // Searching the globs for a glob's own first segment would never end.
            let mut globs = module.globs.iter().filter(|glob| glob[0] != name);
            globs.find_map(|glob| {
                let source = self.resolve(scope, glob, depth + 4)?;
                let is_module = source.item.is_none();
                is_module.then(|| self.look_up(&source.module, name, is_last, depth + 4))?
            })
        }
    }
}

/// Collects what one module defines and mentions.
#[derive(Default)]
struct Collector {
    module: Module,
    children: Vec<syn::ItemMod>,
}

impl Collector {
    fn add_use(&mut self, mention: Mention, mut path: Path, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.add_use(mention, path, &it.tree);
            }
            UseTree::Group(it) => {
                return (it.items.iter()).for_each(|it| self.add_use(mention, path.clone(), it));
            }
            UseTree::Glob(_) => {
                self.module.mentions.insert((mention, path.clone()));
                return self.module.globs.push(path);
            }
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        let alias = alias.unwrap_or_else(|| match path.last() {
            Some(parent) if name == "self" => parent.clone(),
            _ => name.to_string(),
        });
        path.push(name.to_string());
        self.module.mentions.insert((mention, path.clone()));
        self.module.aliases.insert(alias, path);
    }

    /// A macro's input need not be Rust, so each run of `a::b::c` in it counts as a path.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Path::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Ident(name) if colons == 2 => path.push(name.to_string()),
                TokenTree::Punct(it)
                    if it.as_char() == ':' && (colons == 1 || it.spacing() == Spacing::Joint) =>
                {
                    colons += 1;
                    continue;
                }
                other => {
                    self.add_token_path(std::mem::take(&mut path));
                    match other {
                        TokenTree::Ident(name) => path.push(name.to_string()),
                        TokenTree::Group(group) => self.add_tokens(group.stream()),
                        _ => {}
                    }
                }
            }
            colons = 0;
        }
        self.add_token_path(path);
    }

    fn add_token_path(&mut self, path: Path) {
        // A lone word in lower case is far more often a variable or a field than a function.
        if path.len() > 1 || path.iter().any(|it| it.starts_with(char::is_uppercase)) {
            self.module.mentions.insert((Mention::Inline, path));
        }
    }
}

impl Visit<'_> for Collector {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Impl(it) => (&it.attrs, None),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Mod(it) => (&it.attrs, None),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Use(it) => (&it.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if is_test_only(attributes) {
            return;
        }
        self.module.items.extend(name.map(ToString::to_string));
        match item {
            Item::Mod(it) => self.children.push(it.clone()),
            Item::Use(it) => {
                let mention = match it.vis {
                    Visibility::Inherited => Mention::Use,
                    _ => Mention::ReExport,
                };
                self.add_use(mention, Path::new(), &it.tree);
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        match item {
            ImplItem::Fn(it) if is_test_only(&it.attrs) => {}
            _ => visit::visit_impl_item(self, item),
        }
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        match statement {
            Stmt::Local(it) if is_test_only(&it.attrs) => {}
            Stmt::Macro(it) if is_test_only(&it.attrs) => {}
            _ => visit::visit_stmt(self, statement),
        }
    }

    fn visit_field(&mut self, field: &syn::Field) {
        if !is_test_only(&field.attrs) {
            visit::visit_field(self, field);
        }
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        match syn::parse2::<syn::File>(call.tokens.clone()) {
            Ok(file) => file.items.iter().for_each(|item| self.visit_item(item)),
            Err(_) => self.add_tokens(call.tokens.clone()),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|it| it.ident.to_string());
        (self.module.mentions).insert((Mention::Inline, segments.collect()));
        visit::visit_path(self, path);
    }

    fn visit_attribute(&mut self, _: &Attribute) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let lists = (attributes.iter()).filter_map(|it| it.meta.require_list().ok());
    lists.filter(|it| it.path.is_ident("cfg")).any(|it| {
        let condition = it.tokens.to_string().replace(' ', "");
        condition == "test" || condition == "false" || condition.starts_with("all(test,")
    })
}
