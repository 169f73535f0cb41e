# The public interface. Type checkers read this file, and `__init__.py` imports each name from it on first use.
from .data.documents import load_documents as load_documents
from .data.episodes import load_episodes as load_episodes
from .data.shapeworld.builder import load_shapeworld as load_shapeworld
from .models.auto import register as register
from .models.documents.configuration_documents import DocumentConfig as DocumentConfig
from .models.documents.modeling_documents import DocumentModel as DocumentModel
from .models.documents.processing_documents import DocumentProcessor as DocumentProcessor
from .models.few_shot.collation import EpisodeCollator as EpisodeCollator
from .models.few_shot.concept import Concept as Concept
from .models.few_shot.configuration_few_shot import ConceptConfig as ConceptConfig
from .models.few_shot.inputs import Clues as Clues
from .models.few_shot.inputs import support_mean as support_mean
from .models.few_shot.modeling_few_shot import ConceptModel as ConceptModel
from .models.few_shot.modeling_few_shot import ConceptOutput as ConceptOutput
from .models.few_shot.processing_few_shot import ConceptProcessor as ConceptProcessor
from .models.l3.configuration_l3 import L3Config as L3Config
from .models.l3.modeling_l3 import L3Model as L3Model
from .models.linear_document.configuration_linear_document import LinearDocumentConfig as LinearDocumentConfig
from .models.linear_document.modeling_linear_document import LinearDocumentModel as LinearDocumentModel
from .models.lsl.configuration_lsl import LSLConfig as LSLConfig
from .models.lsl.modeling_lsl import LSLModel as LSLModel
from .models.meta.configuration_meta import MetaConfig as MetaConfig
from .models.meta.modeling_meta import MetaModel as MetaModel
from .models.photos.configuration_photos import PhotosConfig as PhotosConfig
from .models.photos.modeling_photos import PhotosModel as PhotosModel
from .models.photos.processing_photos import PhotosProcessor as PhotosProcessor
from .models.relational.configuration_relational import RelationalConfig as RelationalConfig
from .models.relational.modeling_relational import RelationalModel as RelationalModel
from .models.retrieval.configuration_retrieval import RetrievalConfig as RetrievalConfig
from .models.retrieval.modeling_retrieval import RetrievalModel as RetrievalModel
from .models.vlbert.configuration_vlbert import VLBertConfig as VLBertConfig
from .models.vlbert.modeling_vlbert import VLBertModel as VLBertModel
from .reports.visualization import draw_episode as draw_episode
from .search.concept_repository import ConceptRepository as ConceptRepository
from .search.export import export as export
from .search.find import describe as describe
from .search.find import find as find
from .search.library import Library as Library
from .search.precision_estimation import draw_sample as draw_sample
from .search.sources import examples_in as examples_in
from .search.tables import add_columns as add_columns
from .search.tables import write_hits as write_hits
from .search.tables import write_tags as write_tags
from .search.tagging import remove_tags as remove_tags
from .search.tagging import write_keywords as write_keywords
from .search.tagging import write_links as write_links
from .training.arguments import TrainingArguments as TrainingArguments
from .training.callbacks import FewShotCallback as FewShotCallback
from .training.initialization import create_model as create_model
from .training.run import train as train
from .training.trainer import Trainer as Trainer

__version__: str
PHOTOS_MODEL: str
SHAPEWORLD_MODEL: str
