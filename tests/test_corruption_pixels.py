import itertools
from io import BytesIO

import imagecorruptions
import numpy as np
import pytest
import torch
from corruptions import RANDOM, REFERENCES, SEVERITIES, as_images, as_pixels, gaps
from PIL import Image
from scipy import ndimage, stats
from skimage import data

from brittle.core.errors import BrittleError
from brittle.distortions.alexnet import EXTRA, STANDARD
from brittle.distortions.corruptions import corrupt

ALL = STANDARD + EXTRA
SEED = 2**62 + 3
# The astronaut has pure blacks and greys, where hue and saturation are special.
PHOTOGRAPH = np.array(Image.fromarray(data.astronaut()).resize((224, 224)))
OBLONG = PHOTOGRAPH[120:157, 90:143].copy()


def ours(image, name, severity, seed=SEED, frost=(), jpeg=False):
    result = corrupt(as_pixels([image]), name, severity, torch.tensor([seed]), frost, jpeg=jpeg)
    return as_images(result)[0].astype(int)


def flat(level, height=224, width=224, channels=3):
    return np.full((height, width, channels), level, np.uint8)


def speckled(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_the_names_are_the_released_folders_in_order():
    assert list(STANDARD) == imagecorruptions.get_corruption_names("common")
    assert list(EXTRA) == imagecorruptions.get_corruption_names("validation")


@pytest.mark.parametrize("severity", SEVERITIES)
@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in ("snow", "spatter")])
def test_pixels_are_within_a_grey_level_of_another_implementation(name, severity):
    assert gaps(name, PHOTOGRAPH, severity, SEED).max() <= 1
    # At odd sizes a pixel's centre can lie on a cell's border, where the closed form must guess.
    oblong = PHOTOGRAPH[:32, 64:128] if name == "pixelate" else OBLONG
    if name != "elastic_transform":  # its reference is for 224 pixels
        assert gaps(name, oblong, severity, SEED).max() <= 1


@pytest.mark.parametrize("severity", SEVERITIES)
def test_snow_matches_the_peer(severity):
    # The flakes are added twice, and the peer takes them to 8 bits at another step.
    assert gaps("snow", PHOTOGRAPH, severity, SEED).max() <= 2


@pytest.mark.parametrize("severity", SEVERITIES)
def test_spatter_matches_the_peer(severity):
    # Its thresholds can turn a rounding error into a few different pixels.
    assert (gaps("spatter", PHOTOGRAPH, severity, SEED) > 1).mean() < 0.001


@pytest.mark.parametrize("severity", SEVERITIES)
def test_defocus_reflects_an_image_that_is_smaller_than_its_disc(severity):
    tiny = OBLONG[:5, :8]
    surrounded = np.pad(tiny, ((16, 16), (16, 16), (0, 0)), "reflect")
    expected = imagecorruptions.corrupt(surrounded, severity, "defocus_blur")[16:-16, 16:-16]
    assert np.abs(ours(tiny, "defocus_blur", severity) - expected).max() <= 1


@pytest.mark.parametrize(
    ("severity", "sigma", "reach", "sweeps"),
    [(1, 0.7, 1, 2), (2, 0.9, 2, 1), (3, 1, 2, 3), (4, 1.1, 3, 2), (5, 1.5, 4, 2)],
)
def test_glass_blur_equals_a_loop_that_copies_pixel_by_pixel(severity, sigma, reach, sweeps):
    def blur(image):
        return ndimage.gaussian_filter(image.astype(float), (sigma, sigma, 0), mode="nearest") // 1

    height, width, _ = OBLONG.shape
    generator = np.random.default_rng(SEED)
    image = blur(OBLONG)
    for _ in range(sweeps):
        down, right = generator.integers(-reach, reach, (2, height, width))
        for row in range(height - reach, reach, -1):
            for column in range(width - reach, reach, -1):
                image[row, column] = image[row + down[row, column], column + right[row, column]]
    assert np.abs(ours(OBLONG, "glass_blur", severity) - blur(image)).max() <= 1


@pytest.mark.parametrize(
    ("severity", "density", "decay"),
    [(1, 1.5, 2), (2, 2, 2), (3, 2.5, 1.7), (4, 2.5, 1.5), (5, 3, 1.4)],
)
def test_fog_equals_a_diamond_square_loop(severity, density, decay):
    draws = np.random.default_rng(SEED).random((256, 256), np.float32).astype(float)
    cloud, spread = np.zeros((256, 256)), 100
    for half in (128, 64, 32, 16, 8, 4, 2, 1):
        diagonal = list(itertools.product((-half, half), repeat=2))
        straight = [(-half, 0), (half, 0), (0, -half), (0, half)]
        for top, left, around in ((half, half, diagonal), (0, half, straight), (half, 0, straight)):
            for y, x in itertools.product(range(top, 256, 2 * half), range(left, 256, 2 * half)):
                mean = sum(cloud[(y + dy) % 256, (x + dx) % 256] for dy, dx in around) / 4
                cloud[y, x] = mean + spread**2 * (2 * draws[y, x] - 1)
        spread /= decay
    cloud = (cloud - cloud.min()) / np.ptp(cloud)

    dim = PHOTOGRAPH // 2
    peak = dim.max() / 255
    expected = (dim + 255 * density * cloud[:224, :224, None]) * peak / (peak + density)
    assert np.abs(ours(dim, "fog", severity) - expected // 1).max() <= 1


@pytest.mark.parametrize("level", [10, 128, 255])
@pytest.mark.parametrize(("severity", "white"), list(enumerate((60, 25, 12, 5, 3), 1)))
def test_shot_noise_counts_photons(severity, white, level):
    found = ours(flat(level), "shot_noise", severity)
    counts = np.arange(white)
    shares = [(found <= 255 * count // white).mean() for count in counts]
    assert shares == pytest.approx(stats.poisson.cdf(counts, white * level / 255), abs=0.005)


@pytest.mark.parametrize(("severity", "white"), list(enumerate((60, 25, 12, 5, 3), 1)))
def test_shot_noise_gives_each_draw_its_poisson_quantile(severity, white):
    pixels = speckled(1, 3, 100, 100).mul(1.2).sub(0.1).clamp(0, 1)
    draws = np.random.default_rng(SEED).random(pixels.shape, np.float32)
    expected = stats.poisson.ppf(draws, white * pixels.double().numpy()).clip(0, white)
    found = corrupt(pixels, "shot_noise", severity, torch.tensor([SEED]), jpeg=False)
    # Rounding error can move a draw that lies on the step between two counts.
    assert ((255 * found).round().numpy() != 255 * expected // white).sum() <= 2


@pytest.mark.parametrize(("severity", "share"), list(enumerate((0.03, 0.06, 0.09, 0.17, 0.27), 1)))
def test_impulse_noise_sets_single_channels_to_black_or_white(severity, share):
    found = ours(flat(128), "impulse_noise", severity)
    assert set(np.unique(found)) == {0, 128, 255}
    assert [(found == 0).mean(), (found == 255).mean()] == pytest.approx([share / 2] * 2, rel=0.06)
    assert (found == 128).all(2).mean() == pytest.approx((1 - share) ** 3, abs=0.01)


@pytest.mark.parametrize(
    ("severity", "kept", "added"),
    [(1, 1, 0.4), (2, 0.8, 0.6), (3, 0.7, 0.7), (4, 0.65, 0.7), (5, 0.6, 0.75)],
)
def test_frost_blends_in_the_photograph(severity, kept, added):
    pane = PHOTOGRAPH[::-1]
    found = ours(PHOTOGRAPH, "frost", severity, frost=list(as_pixels([pane])))
    expected = (kept * PHOTOGRAPH.astype(float) + added * pane).clip(0, 255) // 1
    assert np.abs(found - expected).max() <= 1


def test_frost_draws_every_crop_of_every_photograph():
    panes = speckled(2, 3, 9, 10)
    crops = panes.unfold(2, 8, 1).unfold(3, 8, 1).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    found = corrupt(torch.zeros(200, 3, 8, 8), "frost", 1, torch.arange(200), [*panes], jpeg=False)
    gap, crop = (found[:, None] - 0.4 * crops).abs().flatten(2).amax(2).min(1)
    assert gap.max() < 1.01 / 255
    assert set(crop.tolist()) == set(range(12))


@pytest.mark.parametrize("size", [(1, 1), (5, 400), (400, 5)])
def test_a_small_photograph_of_frost_is_enlarged(size):
    red = torch.tensor([1.0, 0, 0]).view(3, 1, 1).expand(3, *size)
    assert (ours(flat(0, 37, 53), "frost", 1, frost=[red]) == (102, 0, 0)).all()
    assert (ours(flat(0, 37, 53, 1), "frost", 1, frost=[red]) == int(102 * 0.299)).all()


def test_drawn_frost_has_the_brightness_and_contrast_of_the_released_photographs():
    folder = imagecorruptions.__path__[0]
    files = "frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg"
    panes = [np.array(Image.open(f"{folder}/frost/{file}").convert("RGB")) for file in files]

    def traits(frost):
        black = torch.zeros(100, 3, 224, 224)
        found = corrupt(black, "frost", 5, torch.arange(100), frost, jpeg=False).mean(1)
        measures = found.mean((1, 2)), found.std((1, 2)), found.diff().std((1, 2))
        return torch.stack(measures).mean(1).tolist()

    assert traits([]) == pytest.approx(traits([as_pixels([pane])[0] for pane in panes]), rel=0.2)


def test_the_elastic_warp_moves_a_small_image_by_the_same_share_of_its_side():
    def ramps(side):
        ramp = (torch.arange(side) + 0.5).div(side).expand(8, 1, side, side)
        warped = corrupt(ramp, "elastic_transform", 1, torch.arange(8), jpeg=False)
        return torch.nn.functional.adaptive_avg_pool2d(warped - ramp, 4).numpy()

    # The smooth displacement stays in pixels, so it blurs the likeness.
    assert np.corrcoef(ramps(96).flatten(), ramps(224).flatten())[0, 1] > 0.8
    assert ramps(96).std() == pytest.approx(ramps(224).std(), rel=0.3)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_last_step_is_a_jpeg_of_quality_85(channels):
    image = OBLONG[..., :channels]
    file = BytesIO()
    before = ours(image, "gaussian_noise", 1).astype(np.uint8).squeeze()
    Image.fromarray(before).save(file, "JPEG", quality=85, optimize=True)
    assert np.array_equal(ours(image, "gaussian_noise", 1, jpeg=True).squeeze(), Image.open(file))


def test_values_are_rounded_down_but_a_whole_level_is_kept():
    assert (ours(flat(100, 8, 8), "brightness", 1) == 125).all()  # 125.5
    levels = torch.arange(256).div(255).view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    blurred = corrupt(levels, "gaussian_blur", 2, torch.arange(256), jpeg=False)
    assert torch.equal(blurred, levels)


@pytest.mark.parametrize("name", ["defocus_blur", "glass_blur", "snow", "frost", "fog", "spatter"])
def test_a_grey_image_gets_the_grey_of_the_colour_result(name):
    grey = OBLONG[..., :1] // 4
    expected = ours(grey.repeat(3, 2), name, 4) @ (0.299, 0.587, 0.114)
    assert np.abs(ours(grey, name, 4)[..., 0] - expected).max() <= 1


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 8, 8), (1, 8, 8), (3, 32, 32), (1, 21, 300)])
def test_every_size_runs_and_gives_8_bit_pixels(name, shape):
    pixels = torch.cat([speckled(1, *shape), torch.zeros(1, *shape), torch.ones(1, *shape)])
    for severity in SEVERITIES:
        found = corrupt(pixels, name, severity, torch.arange(3), jpeg=False)
        assert (found.shape, found.dtype) == (pixels.shape, torch.float32)
        assert torch.isin(found, torch.arange(256) / 255).all()


@pytest.mark.parametrize("name", ALL)
def test_a_large_image_is_corrupted_to_its_far_corner(name):
    pixels = as_pixels([data.coffee()[:300, :380]])
    found = corrupt(pixels, name, 5, torch.tensor([0]), jpeg=False)
    assert (found - pixels)[..., 260:, 260:].abs().mean() > 1 / 255


@pytest.mark.parametrize("name", ALL)
def test_a_row_depends_on_its_own_pixels_and_seed_alone(name):
    pixels, seeds = speckled(3, 3, 33, 47), torch.tensor([5, SEED, 2**63 - 1])
    untouched, torch_state = pixels.clone(), torch.get_rng_state()
    np.random.seed(0)
    for severity in (2, 5):
        together = corrupt(pixels, name, severity, seeds)
        alone = [corrupt(pixels[[row]], name, severity, seeds[[row]]) for row in range(3)]
        assert torch.equal(together, torch.cat(alone))
    assert torch.equal(pixels, untouched)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.random.random() == np.random.RandomState(0).random()


def test_rows_keep_their_seeds_in_a_batch_that_is_done_in_parts():
    pixels, seeds = speckled(300, 3, 8, 8), torch.arange(300)
    backwards = corrupt(pixels.flip(0), "gaussian_noise", 1, seeds.flip(0))
    assert torch.equal(corrupt(pixels, "gaussian_noise", 1, seeds), backwards.flip(0))


@pytest.mark.parametrize("name", ALL)
def test_only_the_random_ones_change_with_the_high_bits_of_the_seed(name):
    same = np.array_equal(ours(OBLONG, name, 3, seed=1), ours(OBLONG, name, 3, seed=1 + 2**40))
    assert same == (name not in RANDOM)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ALL)
def test_a_gpu_gives_the_same_pixels_but_for_rounding(name):
    pixels, seeds = as_pixels([PHOTOGRAPH, PHOTOGRAPH[::-1]]), torch.arange(2)
    assert corrupt(pixels.cuda(), name, 1, seeds.cuda()).is_cuda
    for severity in SEVERITIES:
        found = corrupt(pixels.cuda(), name, severity, seeds.cuda(), jpeg=False).cpu()
        gap = (found - corrupt(pixels, name, severity, seeds, jpeg=False)).abs()
        assert (gap > 1.5 / 255).float().mean() < 0.001


def test_an_empty_batch_stays_empty():
    assert corrupt(torch.zeros(0, 3, 8, 8), "fog", 1, torch.arange(0)).shape == (0, 3, 8, 8)


@pytest.mark.parametrize(
    ("channels", "name", "severity", "message"),
    [
        (3, "gausian_noise", 1, "Did you mean 'gaussian_noise'"),
        (3, "fog", 0, "not 0"),
        (3, "fog", 6, "not 6"),
        (4, "fog", 1, "grey or RGB"),
    ],
)
def test_bad_input_is_refused(channels, name, severity, message):
    with pytest.raises(BrittleError, match=message):
        corrupt(torch.zeros(1, channels, 8, 8), name, severity, torch.arange(1))


def test_one_seed_does_not_serve_many_rows():
    with pytest.raises(ValueError, match="one seed each"):
        corrupt(torch.zeros(2, 3, 8, 8), "gaussian_noise", 1, torch.arange(1))
