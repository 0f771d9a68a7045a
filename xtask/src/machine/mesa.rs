//! Mesa's drivers for GPUs that the machine lacks, in `target/mesa`.
//!
//! A no-op DRM shim takes the place of the kernel's driver. Mesa then reports a real GPU's properties and compiles each
//! pipeline for it, but runs nothing. The packages are Debian 13's, with their own C library, and are only unpacked.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::vulkan::{self, Environment};
use crate::files;
use crate::shell::{self, Run};

const RELEASE: &str = "trixie";
const BACKPORTS: &str = "trixie-backports";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

/// The drivers, the translator to Metal, what those load, and what Intel's shim is built with.
const PACKAGES: &str = "mesa-vulkan-drivers mesa-drm-shim spirv-cross libc6 libdisplay-info2 libdrm-amdgpu1 libdrm2 \
    libedit2 libelf1t64 libgcc-s1 libllvm19 libpng16-16t64 libstdc++6 libwayland-client0 libxcb-dri3-0 libxcb-present0 \
    libxcb1 libxml2 libz3-4 libzstd1 libx11-xcb1 libxcb-randr0 libxcb-shm0 libxcb-sync1 libxcb-xfixes0 libxshmfence1 \
    libdrm-dev python3-mako python3-markupsafe";

/// Debian does not build Intel's shim. It takes these of Mesa's files, which is much quicker than Mesa's own build.
const SHIM_FOLDERS: &str = "*/include/* */src/c11/* */src/compiler/*.h */src/drm-shim/* */src/intel/* */src/util/*";
const SHIM_GENERATORS: [&str; 3] = [
    "gen_wa_helpers.py mesa_defs.json intel_wa.h intel_wa.c",
    "intel_device_info_gen_h.py intel_device_info_gen.h",
    "intel_device_info_serialize_gen_c.py serialize.c",
];
const SHIM_SOURCES: [(&str, &str); 5] = [
    ("intel/tools", "intel_noop_drm_shim"),
    ("intel/dev", "intel_debug intel_device_info intel_wa serialize i915/intel_device_info"),
    ("drm-shim", "device drm_shim"),
    ("c11/impl", "threads_posix"),
    (
        "util",
        "anon_file futex hash_table log os_file os_misc parson ralloc set simple_mtx u_call_once u_debug u_process vma",
    ),
];
const SHIM_FLAGS: &str = "-shared -fPIC -w -fvisibility=hidden -ffunction-sections -fdata-sections -Wl,--gc-sections \
    -Wl,-z,defs -Iinclude -Isrc -Isrc/intel -Isrc/intel/dev -Isrc/util -DNDEBUG -DMESA_DEBUG=0 -D_GNU_SOURCE \
    -DUSE_GCC_ATOMIC_BUILTINS";
const SHIM_FEATURES: &str = "PTHREAD STRUCT_TIMESPEC LIBDRM ENDIAN_H MEMFD_CREATE LINUX_FUTEX_H SECURE_GETENV SYSCONF \
    FUNC_ATTRIBUTE_VISIBILITY PROGRAM_INVOCATION_NAME __BUILTIN_FFS __BUILTIN_FFSLL";

/// One of Mesa's drivers.
pub(crate) struct Driver {
    /// The names of its manifest and of its shim.
    pub(crate) manifest: &'static str,
    pub(crate) shim: &'static str,
}

fn prefix() -> PathBuf {
    shell::target().join("mesa")
}

fn shim(name: &str) -> PathBuf {
    prefix().join(LIBRARIES).join(format!("lib{name}_noop_drm_shim.so"))
}

/// Intel's shim is made last.
pub(super) fn is_installed() -> bool {
    shim("intel").exists()
}

/// The Debian archive that the system's own packages come from.
pub(super) fn archive() -> Option<String> {
    let targets =
        shell::command("apt-get").args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]).probe()?;
    let archive = targets.lines().find(|uri| uri.ends_with("/debian/"))?;
    if cfg!(target_arch = "x86_64") && Path::new(KEYRING).exists() { Some(archive.into()) } else { None }
}

pub(super) fn install() -> Result<()> {
    let archive = archive().context("apt has no Debian archive")?;
    let work = files::empty_folder(prefix())?.join("work");
    let source = |kind: &str, suite: &str| format!("{kind} [signed-by={KEYRING}] {archive} {suite} main\n");
    let sources = [source("deb", RELEASE), source("deb", BACKPORTS), source("deb-src", BACKPORTS)];
    files::write(work.join("sources.list"), sources.concat())?;
    files::write(work.join("status"), "")?;
    files::empty_folder(work.join("lists/partial"))?;
    apt(&work).arg("update").run()?;
    apt(&work).args(["download", "--target-release", BACKPORTS]).args(PACKAGES.split_whitespace()).run()?;
    apt(&work).args(["source", "--download-only", "--target-release", BACKPORTS, "mesa"]).run()?;
    for file in files::children(&work) {
        let name = file.to_string_lossy();
        if name.ends_with(".deb") {
            shell::command("dpkg-deb").arg("--extract").arg(&file).arg(prefix()).run()?;
        } else if name.contains(".orig.tar.") && !name.ends_with(".asc") {
            let mut tar = shell::command("tar");
            tar.current_dir(&work).args(["--extract", "--strip-components=1", "--wildcards", "--file"]).arg(&file);
            tar.args(SHIM_FOLDERS.split(' ')).run()?;
        }
    }
    build_intel_shim(&work)?;
    Ok(std::fs::remove_dir_all(work)?)
}

/// apt with all its state in `folder`, so that it needs no root and leaves the system's alone.
fn apt(folder: &Path) -> Command {
    let mut apt = shell::command("apt-get");
    apt.current_dir(folder).args(["--quiet", "--option=Dir::Etc::SourceParts=-", "--option=Acquire::Languages=none"]);
    let places =
        [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("State::status", "status"), ("Cache", "")];
    for (setting, name) in places {
        apt.arg(format!("--option=Dir::{setting}={}", folder.join(name).display()));
    }
    apt
}

fn build_intel_shim(source: &Path) -> Result<()> {
    for generator in SHIM_GENERATORS {
        let mut python = shell::command("python3");
        python
            .current_dir(source.join("src/intel/dev"))
            .env("PYTHONPATH", prefix().join("usr/lib/python3/dist-packages"));
        python.args(generator.split(' ')).run()?;
    }
    let mut cc = shell::command("cc");
    cc.current_dir(source).args(SHIM_FLAGS.split_whitespace());
    cc.args(SHIM_FEATURES.split_whitespace().map(|feature| format!("-DHAVE_{feature}")));
    cc.args(["usr/include", "usr/include/libdrm"].map(|folder| format!("-I{}", prefix().join(folder).display())));
    for (folder, names) in SHIM_SOURCES {
        cc.args(names.split(' ').map(|name| format!("src/{folder}/{name}.c")));
    }
    cc.arg(prefix().join(LIBRARIES).join("libdrm.so.2")).arg("-o").arg(shim("intel")).run()
}

/// The packages' own dynamic linker. The program and its arguments follow.
fn linker() -> Command {
    let libraries = prefix().join(LIBRARIES);
    let mut linker = shell::command(libraries.join("ld-linux-x86-64.so.2"));
    let folders = format!("{}:{}:/{LIBRARIES}", vulkan::exported().join("lib").display(), libraries.display());
    linker.arg("--library-path").arg(folders);
    linker
}

/// A `program` whose only Vulkan driver is this one, under validation.
pub(crate) fn on_driver(driver: &Driver, program: &Path) -> Result<Command> {
    let mut command = Environment::conda_validation()?.apply(linker());
    command.env("VK_DRIVER_FILES", prefix().join(format!("usr/share/vulkan/icd.d/{}_icd.json", driver.manifest)));
    command.env("MESA_SHADER_CACHE_DISABLE", "true").arg("--preload").arg(shim(driver.shim)).arg(program);
    Ok(command)
}

/// SPIRV-Cross, with which MoltenVK translates.
pub(crate) fn spirv_cross() -> Command {
    let mut command = linker();
    command.arg(prefix().join("usr/bin/spirv-cross"));
    command
}
