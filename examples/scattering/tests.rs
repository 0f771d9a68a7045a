//! Known intensities, fits and files. `xtask/scripts/scattering.py` compares random parameters with sasmodels.

use super::*;

fn parameters(particle: Particle, words: &str) -> Result<Parameters> {
    Parameters::parse(particle, &words.split_whitespace().map(String::from).collect::<Vec<_>>())
}

fn description(particle: Particle, dtype: DType) -> Description {
    Description { particle, dtype, is_2d: false, free: Vec::new() }
}

fn intensities(device: &Device, dtype: DType, parameters: &Parameters, q: &[f64]) -> Result<Vec<f64>> {
    Ok(Calculator::new(description(parameters.particle, dtype), device.clone(), 1e-5)?
        .run(parameters, Points::Curve(q))?
        .remove(0))
}

fn known_intensities(device: &str) -> Result<()> {
    let device = Device::open(device)?;
    let sphere =
        parameters(Particle::Sphere, "radius=120 radius_pd=0.2 radius_pd_n=45 sld=6 sld_solvent=1 background=0")?;
    let cylinder = parameters(Particle::Cylinder, "background=0")?;
    let cases = [
        (sphere, [0.01, 0.1, 0.2], [17439.5295, 3.68016987, 0.228843099]),
        (cylinder, [0.01, 0.05, 0.2], [301.823887, 53.6661653, 0.0417613868]),
    ];
    for (dtype, tolerance) in [(DType::F64, 3e-9), (DType::F32, 2e-5)] {
        for (parameters, q, expected) in &cases {
            let got = intensities(&device, dtype, parameters, q)?;
            assert!(got.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < tolerance), "{dtype}: {got:?}");
        }
    }
    intensities(&device, DType::F64, &parameters(Particle::Sphere, "radius=7 radius_pd=0.1 radius_pd_n=9")?, &[0.3])?;
    assert_eq!(device.programs(), 4);
    Ok(())
}

#[test]
fn known_intensities_on_the_cpu() -> Result<()> {
    known_intensities("cpu")
}

#[test]
fn known_intensities_on_vulkan() -> Result<()> {
    known_intensities("vulkan")
}

#[test]
fn a_fit_recovers_sizes_from_afar() -> Result<()> {
    let device = Device::open("cpu")?;
    let cases = [
        (
            Particle::Sphere,
            "radius=120 radius_pd=0.12 scale=0.02 background=0.3",
            "radius_pd=0.2",
            "scale background radius radius_pd",
        ),
        (Particle::Cylinder, "radius=35 length=170 scale=0.5", "", "scale background radius length"),
        (Particle::Cylinder, "radius=33 length=250", "", "scale background radius length"),
        (Particle::Ellipsoid, "radius_polar=30 radius_equatorial=150", "", "radius_polar radius_equatorial"),
    ];
    for (particle, truth, start, free) in cases {
        let truth = parameters(particle, truth)?;
        let q: Vec<_> = (0..60).map(|i| 0.003 * 1.086f64.powi(i)).collect();
        let intensity = intensities(&device, DType::F64, &truth, &q)?;
        let data =
            Measurement { error: intensity.iter().map(|value| 0.02 * value).collect(), q, intensity, skipped: 0 };
        let description =
            Description { free: free.split(' ').map(String::from).collect(), ..description(particle, DType::F64) };
        let found = fit::fit(&description, &device, 1e-5, &parameters(particle, start)?, &data)?.parameters;
        assert!(
            description.free.iter().all(|name| (found.get(name) / truth.get(name) - 1.0).abs() < 1e-4),
            "{found:?}"
        );
    }
    Ok(())
}

#[test]
fn files_come_in_many_forms() {
    let expected = Measurement { q: vec![0.01, 0.02], intensity: vec![12.5, 3.0], error: vec![0.5, 0.25], skipped: 0 };
    let forms = [
        "0.01 12.5 0.5\n0.02 3 0.25",
        "\u{feff}0.01,12.5,0.5\r\n0.02, 3, 0.25, 9\r\n",
        "Sample 7\n2\nq\tI\tdI\n\n1e-2\t1.25E1\t.5 # first\n# 1 2 3\n0.02\t3.\t0.25\n",
        "q;I;dI\r0,01;12,5;0,5\r0,02; 3; 0,25\r",
        "\"q\",\"I\",\"dI\"\n\"0.01\",\"12.5\",\"0.5\"\n0,02\t3\t0,25",
        "\"0,01\",\"12,5\",\"0,5\"\n;0.02;3;0.25",
        "   0.01    12.5\t\t0.5  ok\n\t0.02 \t3 0.25\n",
    ];
    for text in forms {
        assert_eq!(Measurement::parse(text.as_bytes()).unwrap(), expected, "{text:?}");
    }
    let text = "\u{feff}q/Å I dI\r\n0.01 12.5 0.5\r\n0.02 3 0.25";
    let little_endian: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let latin_1 = b"# q in 1/\xc5\n0.01 12.5 0.5 # 20 \xb0C\n0.02 3 0.25".to_vec();
    for bytes in [little_endian, big_endian, latin_1] {
        assert_eq!(Measurement::parse(&bytes).unwrap(), expected, "{bytes:?}");
    }
    assert_eq!(Measurement::parse(b"0.01 nan 1\n0.02 3 0").unwrap().skipped, 2);
    assert_eq!(Measurement::parse(b"0.01,12.5,0.5\n0.02,,0.25\nn/a,3,0.25").unwrap().skipped, 2);
}

#[test]
fn ambiguous_rows_are_refused() {
    for row in ["0.01,,0.5,9", "0.01 1,234.5 0.5", "0.01,\"1,234\",0.5", "0,01;12,5", "0.01;12.5 0.5", "I,dI,q"] {
        let error = Measurement::parse(format!("q I dI\r\n{row}").as_bytes()).unwrap_err().to_string();
        assert!(error.contains("line 2"), "{error}");
    }
}

#[test]
fn plots_take_any_points() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("plot.png");
    for values in [&[][..], &[0.0], &[0.5], &[-1.0, 1e-300, 0.3, 1e300]] {
        let pixels: Vec<_> = values.iter().map(|&value| [value, 0.1]).collect();
        plot::log_log(&path, &CURVE_AXES, vec![line("model", values, values)])?;
        plot::heat_map(&path, &DETECTOR_AXES, &pixels, values)?;
        plot::losses(&path, values)?;
    }
    assert_eq!(image::image_dimensions(&path)?, (720, 520));
    Ok(())
}

#[test]
fn mistakes_are_named() {
    let cases = [
        ("radios=3", "no parameter \"radios\""),
        ("radius=-3", "negative"),
        ("radius=big", "must be a number"),
        ("radius_pd=0.1 radius_pd_n=1e18", "too many polydispersity points"),
        (
            "radius_pd=0.1 radius_pd_n=2049 length_pd=0.1 length_pd_n=2047 theta_pd=1 theta_pd_n=2",
            "(theta 2, phi 1, radius 2049, length 2047)",
        ),
    ];
    for (words, reason) in cases {
        let error = parameters(Particle::Cylinder, words).and_then(|all| all.grids(true)).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
